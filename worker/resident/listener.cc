#include "worker/resident/listener.h"

#include <fcntl.h>
#include <grp.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>
#include <optional>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"
#include "base/unix_socket.h"

namespace weightlift {
namespace {

constexpr auto kSameUser = static_cast<uid_t>(-1);

absl::Status Failed(std::string_view doing, const std::string& path, int error = errno) {
  return {absl::ErrnoToStatusCode(error),
          absl::StrCat("cannot ", doing, " ", Printable(path), ": ", ErrnoText(error))};
}

absl::StatusOr<std::optional<gid_t>> FindGroup(const std::string& name) {
  if (name.empty()) return std::nullopt;
  group entry{};
  group* found = nullptr;
  std::vector<char> buffer(4 * kKiB);
  while (getgrnam_r(name.c_str(), &entry, buffer.data(), buffer.size(), &found) == ERANGE &&
         buffer.size() < 64 * kMiB) {
    buffer.resize(2 * buffer.size());
  }
  if (found != nullptr) return found->gr_gid;
  if (gid_t number = 0; absl::SimpleAtoi(name, &number) && number != static_cast<gid_t>(-1)) {
    return number;
  }
  return absl::InvalidArgumentError(absl::StrCat("there is no group ", Quote(name),
                                                 "; give --socket-group a group's name or number"));
}

absl::Status MakeFolder(const std::filesystem::path& folder) {
  constexpr mode_t kMode = 0755;
  std::filesystem::path made;
  for (const std::filesystem::path& name : folder) {
    made /= name;
    if (access(made.c_str(), F_OK) == 0) continue;
    // The socket's own mode decides who gets in, and no umask should keep its group out.
    if (mkdir(made.c_str(), kMode) == 0 ? chmod(made.c_str(), kMode) != 0 : errno != EEXIST) {
      return Failed("create the folder", made);
    }
  }
  return absl::OkStatus();
}

// Keeps two workers that start together from each taking the other's socket for stale. Anyone may
// lock a folder, so this gives up after a second.
Descriptor LockFolder(const std::filesystem::path& folder) {
  Descriptor lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  for (int i = 0; i < 200 && flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
       ++i) {
    absl::SleepFor(absl::Milliseconds(5));
  }
  return lock;
}

absl::Status RemoveIfStale(const std::string& path) {
  struct stat entry{};
  if (lstat(path.c_str(), &entry) != 0) return absl::OkStatus();
  if (!S_ISSOCK(entry.st_mode)) {
    return absl::AlreadyExistsError(
        absl::StrCat(Printable(path), " exists and is not a socket; choose another --socket"));
  }
  absl::Status probe = ConnectSocket(path, absl::Milliseconds(100)).status();
  if (probe.ok() || absl::IsDeadlineExceeded(probe)) {
    return absl::AlreadyExistsError(absl::StrCat("another process is listening on ",
                                                 Printable(path),
                                                 "; give each worker its own --socket"));
  }
  if (!absl::IsUnavailable(probe) && !absl::IsNotFound(probe)) return probe;
  if (unlink(path.c_str()) != 0 && errno != ENOENT) return Failed("remove the stale socket", path);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(const std::string& path,
                                                         const std::string& group) {
  if (path.empty() || path.ends_with('/') || path.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError(absl::StrCat(Quote(path), " is no path for a socket"));
  }
  WL_ASSIGN_OR_RETURN(const std::optional<gid_t> gid, FindGroup(group));
  const std::filesystem::path folder = (std::filesystem::path(".") / path).parent_path();
  WL_RETURN_IF_ERROR(MakeFolder(folder));
  const Descriptor lock = LockFolder(folder);
  WL_RETURN_IF_ERROR(RemoveIfStale(path));
  WL_ASSIGN_OR_RETURN(Descriptor socket, BindSocket(path));

  // From here on through a descriptor, since others may be able to write to the folder.
  Descriptor file(open(path.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
  struct stat entry{};
  if (!file.valid() || fstat(file.get(), &entry) != 0) return Failed("open the socket", path);
  if (!S_ISSOCK(entry.st_mode)) return Failed("open the socket", path, ENOTSOCK);
  const std::string same_file = absl::StrCat("/proc/self/fd/", file.get());
  std::unique_ptr<Listener> listener(new Listener(path, std::move(socket), std::move(file)));

  if (gid.has_value() &&
      (chown(same_file.c_str(), kSameUser, *gid) != 0 || chmod(same_file.c_str(), 0660) != 0)) {
    const int error = errno;
    return Failed(absl::StrCat("let the group ", Quote(group), " use"), path, error);
  }
  if (fcntl(listener->fd(), F_SETFL, O_NONBLOCK) != 0 || listen(listener->fd(), SOMAXCONN) != 0) {
    return Failed("listen on", path);
  }
  return listener;
}

Listener::~Listener() {
  struct stat own{};
  struct stat there{};
  if (fstat(file_.get(), &own) == 0 && lstat(path_.c_str(), &there) == 0 &&
      own.st_dev == there.st_dev && own.st_ino == there.st_ino) {
    unlink(path_.c_str());
  }
}

}  // namespace weightlift
