#include "loader/storage/local/local_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/descriptor.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"

namespace weightlift {
namespace {

constexpr const char* kLockName = ".weightlift-lock";

absl::Status WriteError(std::string_view doing, const std::string& path, int error = errno) {
  const bool denied = error == EACCES || error == EPERM || error == EROFS;
  return {denied ? absl::StatusCode::kPermissionDenied : absl::StatusCode::kDataLoss,
          absl::StrCat("cannot ", doing, " ", Printable(path), ": ", ErrnoText(error))};
}

// Some file systems have nothing of the kind to sync, and say so.
absl::Status SyncFolder(const std::string& path) {
  const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const bool synced = folder.valid() && fsync(folder.get()) == 0;
  return synced || errno == EINVAL || errno == ENOSYS || errno == EACCES ? absl::OkStatus()
                                                                         : WriteError("sync", path);
}

// A FileWriter that writes whole pages past the page cache, and the last bytes through it.
class LocalWriter final : public FileWriter {
 public:
  static absl::StatusOr<std::unique_ptr<FileWriter>> Create(const std::string& path,
                                                            uint64_t size) {
    auto writer = std::make_unique<LocalWriter>();
    writer->path_ = path;
    writer->fd_ = Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (!writer->fd_.valid()) return WriteError("create", path);
    if (size < kMiB) return writer;
    // So that the file lies in order, and a disk that is too small says so at once.
    if (fallocate(writer->fd_.get(), FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(size)) != 0 &&
        (errno == ENOSPC || errno == EDQUOT)) {
      return WriteError("write", path);
    }
    writer->direct_ = fcntl(writer->fd_.get(), F_SETFL, O_DIRECT) == 0;
    return writer;
  }

  absl::Status Append(std::span<const std::byte> bytes) override {
    while (direct_ && !bytes.empty()) {
      const bool aligned = reinterpret_cast<uintptr_t>(bytes.data()) % kPageBytes == 0;
      size_t count = bytes.size() - bytes.size() % kPageBytes;
      if (held_ == 0 && aligned && count > 0) {
        WL_RETURN_IF_ERROR(Write(bytes.first(count)));
      } else {
        count = std::min<size_t>(bytes.size(), kPageBytes - held_);
        std::memcpy(&page_[held_], bytes.data(), count);
        held_ = (held_ + count) % kPageBytes;
        if (held_ == 0) WL_RETURN_IF_ERROR(Write(page_));
      }
      bytes = bytes.subspan(count);
    }
    return Write(bytes);
  }

  absl::Status Finish() override {
    LeaveDirectIo();
    WL_RETURN_IF_ERROR(Write(std::span(page_).first(held_)));
    if (fsync(fd_.get()) != 0) return WriteError("write", path_);
    fd_ = Descriptor();
    return absl::OkStatus();
  }

 private:
  void LeaveDirectIo() {
    if (std::exchange(direct_, false)) fcntl(fd_.get(), F_SETFL, 0);
  }

  absl::Status Write(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const ssize_t put = write(fd_.get(), bytes.data(), bytes.size());
      if (put >= 0) {
        bytes = bytes.subspan(put);
      } else if (errno == EINVAL && direct_) {
        LeaveDirectIo();
      } else if (errno != EINTR) {
        return WriteError("write", path_);
      }
    }
    return absl::OkStatus();
  }

  // The start of the page that is written next.
  alignas(kPageBytes) std::array<std::byte, kPageBytes> page_{};
  size_t held_ = 0;
  std::string path_;
  Descriptor fd_;
  bool direct_ = false;
};

// The WritableFolder of NewLocalFolder.
class LocalFolder final : public WritableFolder {
 public:
  explicit LocalFolder(std::string path) : path_(std::move(path)) {}

  ~LocalFolder() override {
    if (lock_.valid()) unlink(PathOf(kLockName).c_str());
  }

  absl::Status Lock() override {
    WL_RETURN_IF_ERROR(MakeFolder(path_));
    const std::string path = PathOf(kLockName);
    Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
    if (!file.valid()) return WriteError("write in", path_);
    // A lock of this kind is not handed on to a child, which could outlive the save.
    struct flock whole{.l_type = F_WRLCK};
    const bool is_held =
        fcntl(file.get(), F_SETLK, &whole) != 0 && (errno == EAGAIN || errno == EACCES);
    if (struct stat found{}; is_held || (fstat(file.get(), &found) == 0 && found.st_nlink == 0)) {
      return absl::AlreadyExistsError(
          absl::StrCat("another process is saving to ", Printable(path_)));
    }
    lock_ = std::move(file);
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<FileWriter>> NewFile(const std::string& name,
                                                      uint64_t size) override {
    return LocalWriter::Create(PathOf(name), size);
  }

  absl::Status Put(const std::string& name, const std::string& contents,
                   const std::string& temporary) override {
    unlink(PathOf(temporary).c_str());
    WL_ASSIGN_OR_RETURN(const std::unique_ptr<FileWriter> writer, NewFile(temporary, 0));
    WL_RETURN_IF_ERROR(writer->Append(std::as_bytes(std::span(contents))));
    WL_RETURN_IF_ERROR(writer->Finish());
    WL_RETURN_IF_ERROR(SyncFolder(path_));  // First the names of the files that it may speak of.
    if (rename(PathOf(temporary).c_str(), PathOf(name).c_str()) != 0)
      return WriteError("write", PathOf(name));
    return SyncFolder(path_);
  }

  absl::Status Link(const std::string& name, const std::string& new_name) override {
    if (link(PathOf(name).c_str(), PathOf(new_name).c_str()) != 0)
      return WriteError("create", PathOf(new_name));
    return SyncFolder(path_);
  }

  absl::Status Remove(const std::string& name) override {
    if (unlink(PathOf(name).c_str()) == 0) return SyncFolder(path_);
    return errno == ENOENT ? absl::OkStatus() : WriteError("remove", PathOf(name));
  }

 private:
  static absl::Status MakeFolder(const std::filesystem::path& path) {
    if (access(path.c_str(), F_OK) == 0) return absl::OkStatus();
    const std::filesystem::path parent = path.parent_path();
    if (!parent.empty() && parent != path) WL_RETURN_IF_ERROR(MakeFolder(parent));
    if (mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) return WriteError("create", path);
    return SyncFolder(parent.empty() ? "." : parent);
  }

  std::string PathOf(std::string_view name) const { return absl::StrCat(path_, "/", name); }

  const std::string path_;
  Descriptor lock_;
};

}  // namespace

std::unique_ptr<WritableFolder> NewLocalFolder(std::string path) {
  return std::make_unique<LocalFolder>(std::move(path));
}

}  // namespace weightlift
