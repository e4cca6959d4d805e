#include "loader/storage/local/local_file.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/storage/local/writers.h"

namespace weightlift {
namespace {

// Image builders give all files one time, in or before 1980, which then says nothing.
constexpr time_t kEarliestTrueTime = 347'155'200;

std::string SizeAndTimes(const struct stat& file) {
  return absl::StrCat(file.st_size, ":", file.st_mtim.tv_sec, ".", file.st_mtim.tv_nsec, ":",
                      file.st_ctim.tv_sec, ".", file.st_ctim.tv_nsec);
}

std::string StampOf(const struct stat& file) {
  return file.st_ctim.tv_sec < kEarliestTrueTime ? "" : SizeAndTimes(file);
}

absl::Status ChangedError(const std::string& path, bool truncated) {
  return absl::DataLossError(
      absl::StrCat(Printable(path), truncated ? " was truncated" : " changed",
                   " while it was being read; load it when nothing is writing to it"));
}

absl::Status ReplacedError(const std::string& path) {
  return absl::DataLossError(absl::StrCat(
      Printable(path),
      " was replaced, moved or removed while it was being read; load it again, or raise "
      "`ulimit -n` so that all of the checkpoint's files can stay open"));
}

absl::Status ReopenError(const std::string& path, int error) {
  if (error == ENOENT || error == ENOTDIR || error == ELOOP || error == EACCES) {
    return ReplacedError(path);
  }
  const std::string failed = absl::StrCat("cannot open ", Printable(path), " again: ");
  return error == EMFILE
             ? absl::ResourceExhaustedError(failed + "too many open files; raise `ulimit -n`")
             : absl::UnavailableError(failed + ErrnoText(error));
}

std::vector<iovec> ToIovecs(Scatter scatter) {
  std::vector<iovec> iovecs;
  iovecs.reserve(scatter.size());
  for (const std::span<std::byte> span : scatter) iovecs.push_back({span.data(), span.size()});
  return iovecs;
}

uint64_t TotalBytes(const std::vector<iovec>& iovecs) {
  uint64_t bytes = 0;
  for (const iovec& part : iovecs) bytes += part.iov_len;
  return bytes;
}

void DropFront(std::span<iovec>& iovecs, uint64_t bytes) {
  for (; !iovecs.empty() && bytes >= iovecs.front().iov_len; iovecs = iovecs.subspan(1)) {
    bytes -= iovecs.front().iov_len;
  }
  if (iovecs.empty()) return;
  iovecs.front().iov_base = static_cast<std::byte*>(iovecs.front().iov_base) + bytes;
  iovecs.front().iov_len -= bytes;
}

}  // namespace

LocalFile::LocalFile(std::string path, const std::string& location, const Handle& first,
                     const struct stat& opened)
    : path_(std::move(path)),
      keeper_(first),
      opened_(opened),
      medium_(MediumOf(first->fd())),
      identity_(IdentityOf(opened)) {
  if (keeper_.stays_open()) return;
  // Neither a new working folder nor a link that comes to lead elsewhere may lose the file.
  std::error_code ignored;
  location_ = LocalFile::RealPath().value_or(std::filesystem::absolute(location, ignored));
}

std::string LocalFile::IdentityOf(const struct stat& file) const {
  // No writer can choose a ctime. With a number that its server gives the file, that holds on any
  // machine. FUSE numbers files per mount, so there the name will do if the time is a fine one.
  // What comes before a newline names the file in any version.
  const std::string version = StampOf(file);
  if (medium_ == Medium::kNetwork && !version.empty()) {
    return absl::StrCat(file.st_ino, "\n", version);
  }
  if (medium_ == Medium::kFuse && !version.empty() && file.st_ctim.tv_nsec != 0) {
    return absl::StrCat(path_.substr(path_.rfind('/') + 1), ":", version);
  }
  return absl::StrCat(MachineId(), ":", file.st_dev, ":", file.st_ino, "\n", SizeAndTimes(file));
}

absl::StatusOr<LocalFile::Handle> LocalFile::Acquire() const {
  return keeper_.Get([this] { return Reopen(); });
}

absl::StatusOr<LocalFile::Handle> LocalFile::Reopen() const {
  // First by name, so that no device or pipe that has taken the file's place is opened.
  struct stat found{};
  if (stat(location_.c_str(), &found) != 0) return ReopenError(path_, errno);
  WL_RETURN_IF_ERROR(CheckSameVersion(found));
  Descriptor fd(open(location_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!fd.valid() || fstat(fd.get(), &found) != 0) return ReopenError(path_, errno);
  WL_RETURN_IF_ERROR(CheckSameVersion(found));
  fcntl(fd.get(), F_SETFL, 0);
  return std::make_shared<const FileHandle>(std::move(fd), size());
}

// Unlike CheckUnchanged, this excuses no new ctime: a closed file's number can pass to another.
absl::Status LocalFile::CheckSameVersion(const struct stat& found) const {
  if (!S_ISREG(found.st_mode)) return ReplacedError(path_);
  if (IdentityOf(found) == identity_) return absl::OkStatus();
  if (found.st_dev != opened_.st_dev || found.st_ino != opened_.st_ino) return ReplacedError(path_);
  return ChangedError(path_, found.st_size < opened_.st_size);
}

absl::Status LocalFile::Settle() {
  WL_ASSIGN_OR_RETURN(const Handle handle, Acquire());
  const int fd = handle->fd();
  const Writers writers = WritersOf(fd, medium_);
  if (writers == Writers::kNone) {
    watch_mappings_ = medium_ == Medium::kMemory;
    // A mapping holds only the file beneath an overlay, so once its descriptor is closed no lease
    // tells.
    return IsOnOverlay(fd) ? CheckNotMapped(fd) : absl::OkStatus();
  }
  // Nothing tells whether such a writer is done, or has only paused.
  if (writers == Writers::kSome) WL_RETURN_IF_ERROR(CheckNotMapped(fd));
  AwaitWriters(fd, opened_, medium_, writers);
  return CheckUnchanged();
}

absl::Status LocalFile::CheckNotMapped(int fd) const {
  if (!IsMappedForWriting(fd, opened_)) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat(Printable(path_),
                   " is mapped for writing, so it could be changed while it is being read; "
                   "load it when that program has unmapped it, or maps it read-only"));
}

std::string LocalFile::stamp() const { return StampOf(opened_); }

absl::StatusOr<std::string> LocalFile::RealPath() const {
  WL_ASSIGN_OR_RETURN(const Handle handle, Acquire());
  std::error_code error;
  std::string real =
      std::filesystem::read_symlink(absl::StrCat("/proc/self/fd/", handle->fd()), error);
  // The kernel also has a name for a file that was removed, or is in another mount namespace.
  struct stat named{};
  if (!error && lstat(real.c_str(), &named) == 0 && named.st_dev == opened_.st_dev &&
      named.st_ino == opened_.st_ino) {
    return real;
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "cannot tell where ", Printable(path_),
      " lies: ", error ? "/proc is not mounted" : "it was moved or replaced while being opened"));
}

absl::Status LocalFile::Read(uint64_t offset, Scatter into) const {
  std::vector<iovec> iovecs = ToIovecs(into);
  const uint64_t end = offset + TotalBytes(iovecs);
  return ReadRest(offset, std::move(iovecs), 0, end);
}

absl::Status LocalFile::ReadRest(uint64_t offset, std::vector<iovec> into, uint64_t done,
                                 uint64_t end) const {
  if (offset + done >= end) return absl::OkStatus();
  WL_ASSIGN_OR_RETURN(const Handle handle, Acquire());
  std::span<iovec> rest = into;
  DropFront(rest, done);
  for (offset += done; offset < end;) {
    const ssize_t got = preadv(handle->fd(), rest.data(), static_cast<int>(rest.size()),
                               static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) return ReadError(offset, errno);
    if (got == 0) {
      return absl::DataLossError(absl::StrCat(
          Printable(path_), " was truncated while it was being read: it had ", size(),
          " bytes, and now has none at offset ", offset, "; load it when it is complete"));
    }
    offset += got;
    DropFront(rest, got);
  }
  return absl::OkStatus();
}

absl::Status LocalFile::ReadError(uint64_t offset, int error) const {
  return absl::DataLossError(absl::StrCat("cannot read ", Printable(path_), " at offset ", offset,
                                          ": ", ErrnoText(error)));
}

double LocalFile::CachedShare() const {
  if (medium_ == Medium::kMemory) return 1;
  const absl::StatusOr<Handle> handle = Acquire();
  return handle.ok() ? (*handle)->probe().CachedShare(0, size()) : 0;
}

Route LocalFile::RouteFor(uint64_t offset, uint64_t bytes, Fallbacks& fallbacks) const {
  if (medium_ == Medium::kMemory) {
    fallbacks.Add("direct I/O does not apply (tmpfs keeps files in memory); copying from there");
    return Route::kCached;
  }
  const absl::StatusOr<Handle> handle = Acquire();
  if (!handle.ok()) return Route::kBuffered;  // The read will report the error.
  const double cached = (*handle)->probe().CachedShare(offset, bytes);
  if (cached == 1) return Route::kCached;
  if (cached > 0.5 || direct_refused_) return Route::kBuffered;
  const FileHandle::Direct& direct = (*handle)->direct();
  if (direct.descriptor != nullptr) return Route::kDirect;
  GiveUpDirect(direct.error, fallbacks);
  return Route::kBuffered;
}

void LocalFile::GiveUpDirect(int error, Fallbacks& fallbacks) const {
  direct_refused_ = true;
  fallbacks.Add(
      absl::StrCat("direct I/O refused (", ErrnoText(error), "); reading through the page cache"));
}

absl::Status LocalFile::CheckUnchanged() const {
  WL_ASSIGN_OR_RETURN(const Handle handle, Acquire());
  const int fd = handle->fd();
  if (watch_mappings_) {
    const std::scoped_lock lock(lease_mutex_);
    if (WritersOf(fd, medium_) == Writers::kSome) WL_RETURN_IF_ERROR(CheckNotMapped(fd));
  }
  if (medium_ == Medium::kNetwork) {
    // Else fstat may give times that this machine has cached for up to a minute.
    struct statx fresh{};
    statx(fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &fresh);
  }
  struct stat now{};
  if (fstat(fd, &now) != 0) return ReadError(0, errno);
  const auto same = [](const timespec& a, const timespec& b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
  };
  // A writer can put mtime back, as `cp -p` does, but not ctime. That also moves when the file
  // gains or loses a name, which is harmless: a new checkpoint may be renamed over this one.
  if (now.st_size == opened_.st_size && same(now.st_mtim, opened_.st_mtim) &&
      (same(now.st_ctim, opened_.st_ctim) || now.st_nlink != opened_.st_nlink)) {
    return absl::OkStatus();
  }
  return ChangedError(path_, now.st_size < opened_.st_size);
}

absl::StatusOr<LocalRead> LocalRead::Of(const File& file, Route route, uint64_t offset,
                                        Scatter into) {
  LocalRead read;
  read.file_ = &dynamic_cast<const LocalFile&>(file);
  read.direct_ = route == Route::kDirect;
  read.offset_ = offset;
  read.into_ = ToIovecs(into);
  WL_ASSIGN_OR_RETURN(const LocalFile::Handle handle, read.file_->Acquire());
  if (read.direct_) read.descriptor_ = handle->direct().descriptor;
  // Also for a direct read whose file has been opened again, and this time refused direct I/O.
  if (read.descriptor_ == nullptr) read.descriptor_ = handle->buffered();
  if (!read.direct_ && read.file_->medium_ == Medium::kDisk) {
    read.fetch_ = HugeFetch(read.fd(), offset, TotalBytes(read.into_));
  }
  return read;
}

absl::Status LocalRead::Complete(int64_t result, Fallbacks& fallbacks) const {
  if (result < 0) {
    const int error = static_cast<int>(-result);
    // Some file systems accept O_DIRECT on open and refuse it here.
    if (direct_ && (error == EINVAL || error == EFAULT || error == EOPNOTSUPP)) {
      file_->GiveUpDirect(error, fallbacks);
    } else if (error != EINTR && error != EAGAIN && error != ENOMEM && error != ECANCELED) {
      return file_->ReadError(offset_, error);
    }
  }
  uint64_t end = offset_ + TotalBytes(into_);
  if (direct_) end = std::min(end, file_->size());
  return file_->ReadRest(offset_, into_, std::max<int64_t>(result, 0), end);
}

}  // namespace weightlift
