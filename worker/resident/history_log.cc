#include "worker/resident/history_log.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>
#include <xxhash.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/descriptor.h"
#include "base/machine.h"
#include "base/small_file.h"
#include "base/status.h"
#include "base/text.h"

namespace weightlift {
namespace {

std::string HistoryLine(const internal::NameHistory& history) {
  return absl::StrCat(history.name(), " ", history.last_version(), " ",
                      absl::Hex(history.first_weights()), "\n");
}

absl::Status CannotKeepHistory(const std::string& path, std::string_view why) {
  return absl::FailedPreconditionError(
      absl::StrCat("cannot keep the version numbers in ", Printable(path), ": ", why));
}

// False leaves the reason in errno.
bool AppendText(const Descriptor& file, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(file.get(), text.data(), text.size());
    if (written < 0) return false;
    text.remove_prefix(written);
  }
  return true;
}

}  // namespace

absl::Status HistoryLog::KeepIn(const std::string& path) {
  WL_RETURN_IF_ERROR(Read(path));
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), ignored);
  Copy copy{.path = path};
  WL_RETURN_IF_ERROR(Rewrite(copy));
  if (histories_.all().empty()) {
    // The rewrite has shown that the file can be written. A worker that never loads leaves nothing
    // behind.
    unlink(path.c_str());
    copy.whole = false;
  } else {
    // The earlier files may lack what was just read. One that fails is tried again by Add.
    for (Copy& earlier : copies_) {
      if (!Rewrite(earlier).ok()) earlier.whole = false;
    }
  }
  copies_.push_back(std::move(copy));
  return absl::OkStatus();
}

absl::Status HistoryLog::Read(const std::string& path) {
  std::error_code ignored;
  const std::filesystem::file_status status = std::filesystem::symlink_status(path, ignored);
  if (!std::filesystem::exists(status)) return absl::OkStatus();
  if (!std::filesystem::is_regular_file(status)) {
    return CannotKeepHistory(path, "it is not a regular file; move it away");
  }
  const absl::StatusOr<std::string> text = ReadSmallFile(path, kGiB);
  if (!text.ok()) {
    return CannotKeepHistory(
        path, absl::StrCat(text.status().message(),
                           "; give that file to this user, or use another --socket"));
  }
  std::vector<std::string_view> lines = absl::StrSplit(*text, '\n');
  lines.pop_back();  // Empty, or cut short by a crash.
  for (const std::string_view line : lines) {
    const std::vector<std::string_view> words = absl::StrSplit(line, ' ');
    int64_t version = 0;
    uint64_t first_weights = 0;
    if (words.size() != 3 || Printable(words[0]) != words[0] ||
        !absl::SimpleAtoi(words[1], &version) || version < 0 ||
        !absl::SimpleHexAtoi(words[2], &first_weights)) {
      return CannotKeepHistory(path, "it is damaged; remove it once no program pins a version");
    }
    internal::NameHistory history;
    history.set_name(words[0]);
    history.set_last_version(version);
    history.set_first_weights(first_weights);
    histories_.Merge(history);
  }
  return absl::OkStatus();
}

absl::Status HistoryLog::Rewrite(Copy& copy) const {
  std::string text;
  for (const auto& [name, history] : histories_.all()) text += HistoryLine(history);
  std::string draft = copy.path + ".XXXXXX";
  const Descriptor file(mkostemp(draft.data(), O_CLOEXEC));
  if (!file.valid()) return CannotKeepHistory(copy.path, ErrnoText(errno));
  // A crash must not leave an empty file in place of a full one.
  const bool replaces = access(copy.path.c_str(), F_OK) == 0;
  if (!AppendText(file, text) || (replaces && fdatasync(file.get()) != 0) ||
      std::rename(draft.c_str(), copy.path.c_str()) != 0) {
    const int error = errno;
    unlink(draft.c_str());
    return CannotKeepHistory(copy.path, ErrnoText(error));
  }
  copy.whole = true;
  return absl::OkStatus();
}

absl::Status HistoryLog::Add(const internal::NameHistory& history) {
  const bool news = histories_.Merge(history);
  absl::Status status;
  for (Copy& copy : copies_) {
    // Not synced, so that a load waits for no disk.
    if (news && copy.whole) {
      const Descriptor file(open(copy.path.c_str(), O_WRONLY | O_APPEND | O_NOFOLLOW | O_CLOEXEC));
      copy.whole = file.valid() && AppendText(file, HistoryLine(histories_.Of(history.name())));
    }
    if (!copy.whole) status.Update(Rewrite(copy));
  }
  return status;
}

std::string HistoryPathBeside(const std::string& socket) { return socket + ".versions"; }

std::string LastingHistoryPath(const std::string& socket) {
  std::error_code ignored;
  const std::filesystem::path path = std::filesystem::weakly_canonical(socket, ignored);
  struct statfs mount{};
  const bool in_memory = statfs(path.parent_path().c_str(), &mount) == 0 &&
                         (mount.f_type == TMPFS_MAGIC || mount.f_type == RAMFS_MAGIC);
  // Many systems have /tmp on a disk, and empty it at boot.
  if (!in_memory && !path.native().starts_with("/tmp/")) return "";
  std::string state = EnvironmentVariable("XDG_STATE_HOME");
  if (!state.starts_with('/')) {
    const std::string home = EnvironmentVariable("HOME");
    if (!home.starts_with('/')) return "";
    state = home + "/.local/state";
  }
  // Machines may share a home.
  const std::string& name = path.native();
  return absl::StrCat(state, "/weightlift/", HostName(), "-",
                      absl::Hex(XXH3_64bits(name.data(), name.size()), absl::kZeroPad16),
                      ".versions");
}

}  // namespace weightlift
