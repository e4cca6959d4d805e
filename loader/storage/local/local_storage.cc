#include "loader/storage/local/local_storage.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/storage/local/local_file.h"
#include "loader/storage/local/local_queues.h"

namespace weightlift {
namespace {

absl::Status PathError(const std::string& path, int error) {
  const std::string name = Printable(path);
  switch (error) {
    case ENOENT:
    case ENOTDIR: {
      std::error_code not_a_link;
      const std::string target = std::filesystem::read_symlink(path, not_a_link);
      if (not_a_link) return absl::NotFoundError(absl::StrCat(name, " does not exist"));
      return absl::NotFoundError(
          absl::StrCat(name, " is a link to ", Printable(target), ", which does not exist"));
    }
    case EACCES:
    case EPERM:
      return absl::PermissionDeniedError(
          absl::StrCat("no permission to read ", name, "; give this user read access to it"));
    case ELOOP:
    case ENAMETOOLONG:
      return absl::InvalidArgumentError(absl::StrCat("cannot open ", name, ": ", ErrnoText(error)));
    case EMFILE:
      return absl::ResourceExhaustedError(
          absl::StrCat("cannot open ", name, ": too many open files; raise `ulimit -n`"));
    default:
      return absl::UnavailableError(absl::StrCat("cannot open ", name, ": ", ErrnoText(error)));
  }
}

absl::Status NotAFile(const std::string& path) {
  return absl::InvalidArgumentError(absl::StrCat(Printable(path), " is not a regular file"));
}

absl::Status CheckPath(const std::string& path) {
  // The system would stop reading at the zero, and open something else.
  if (path.find('\0') == std::string::npos) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(Quote(path), " is not a path"));
}

// The Storage of local paths. Its queues use io_uring, or threads where that is refused.
class LocalStorage final : public Storage {
 public:
  absl::StatusOr<EntryKind> Stat(const std::string& path) override {
    WL_RETURN_IF_ERROR(CheckPath(path));
    struct stat entry{};
    if (stat(path.c_str(), &entry) != 0) return PathError(path, errno);
    if (S_ISDIR(entry.st_mode)) return EntryKind::kFolder;
    if (S_ISREG(entry.st_mode)) return EntryKind::kFile;
    return NotAFile(path);
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    WL_RETURN_IF_ERROR(CheckPath(folder));
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (error) return PathError(folder, error.value());
    std::ranges::sort(names);
    return names;
  }

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    return OpenLocalFile(path, path);
  }

  std::unique_ptr<ReadQueue> NewQueue(int depth, Fallbacks& fallbacks) override {
    absl::StatusOr<std::unique_ptr<ReadQueue>> queue = NewUringQueue(depth, fallbacks);
    if (queue.ok()) return *std::move(queue);
    fallbacks.Add(
        absl::StrCat("io_uring refused (", queue.status().message(), "); reading with threads"));
    return NewThreadQueue(depth, fallbacks);
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<File>> OpenLocalFile(const std::string& path,
                                                    const std::string& name) {
  WL_RETURN_IF_ERROR(CheckPath(path));
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  Descriptor fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat opened{};
  if (!fd.valid() || fstat(fd.get(), &opened) != 0) return PathError(path, errno);
  if (!S_ISREG(opened.st_mode)) return NotAFile(path);
  fcntl(fd.get(), F_SETFL, 0);
  const auto handle = std::make_shared<const FileHandle>(std::move(fd), opened.st_size);
  auto file = std::make_unique<LocalFile>(name, path, handle, opened);
  WL_RETURN_IF_ERROR(file->Settle());
  return file;
}

std::unique_ptr<Storage> NewLocalStorage() { return std::make_unique<LocalStorage>(); }

}  // namespace weightlift
