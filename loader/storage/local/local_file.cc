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

LocalFile::LocalFile(std::string path, Descriptor fd, const struct stat& opened)
    : path_(std::move(path)), fd_(std::move(fd)), opened_(opened), medium_(MediumOf(fd_.get())) {
  // No writer can choose a ctime. With a number that its server gives the file, that holds on any
  // machine. FUSE numbers files per mount, so there the name will do if the time is a fine one.
  // What comes before a newline names the file in any version.
  const std::string version = stamp();
  if (medium_ == Medium::kNetwork && !version.empty()) {
    identity_ = absl::StrCat(opened.st_ino, "\n", version);
  } else if (medium_ == Medium::kFuse && !version.empty() && opened.st_ctim.tv_nsec != 0) {
    identity_ = absl::StrCat(path_.substr(path_.rfind('/') + 1), ":", version);
  } else {
    identity_ = absl::StrCat(MachineId(), ":", opened.st_dev, ":", opened.st_ino, "\n",
                             SizeAndTimes(opened));
  }
  // We keep our own reads in flight. The kernel's read-ahead would fetch other hosts' ranges.
  posix_fadvise(fd_.get(), 0, 0, POSIX_FADV_RANDOM);
}

absl::Status LocalFile::Settle() {
  const Writers writers = WritersOf(fd_.get(), medium_);
  if (writers == Writers::kNone) {
    watch_mappings_ = medium_ == Medium::kMemory;
    // A mapping holds only the file beneath an overlay, so once its descriptor is closed no lease
    // tells.
    return IsOnOverlay(fd_.get()) ? CheckNotMapped() : absl::OkStatus();
  }
  // Nothing tells whether such a writer is done, or has only paused.
  if (writers == Writers::kSome) WL_RETURN_IF_ERROR(CheckNotMapped());
  AwaitWriters(fd_.get(), opened_, medium_, writers);
  return CheckUnchanged();
}

absl::Status LocalFile::CheckNotMapped() const {
  if (!IsMappedForWriting(fd_.get(), opened_)) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat(Printable(path_),
                   " is mapped for writing, so it could be changed while it is being read; "
                   "load it when that program has unmapped it, or maps it read-only"));
}

std::string LocalFile::stamp() const {
  return opened_.st_ctim.tv_sec < kEarliestTrueTime ? "" : SizeAndTimes(opened_);
}

absl::StatusOr<std::string> LocalFile::RealPath() const {
  std::error_code error;
  std::string real =
      std::filesystem::read_symlink(absl::StrCat("/proc/self/fd/", fd_.get()), error);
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
  std::span<iovec> rest = into;
  DropFront(rest, done);
  for (offset += done; offset < end;) {
    const ssize_t got =
        preadv(fd_.get(), rest.data(), static_cast<int>(rest.size()), static_cast<off_t>(offset));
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

double LocalFile::CachedShare() const { return CachedShare(0, size()); }

double LocalFile::CachedShare(uint64_t offset, uint64_t bytes) const {
  if (medium_ == Medium::kMemory) return 1;
  std::call_once(probe_once_, [&] { probe_.emplace(fd_.get(), size()); });
  return probe_->CachedShare(offset, bytes);
}

Route LocalFile::RouteFor(uint64_t offset, uint64_t bytes, Fallbacks& fallbacks) const {
  if (medium_ == Medium::kMemory) {
    fallbacks.Add("direct I/O does not apply (tmpfs keeps files in memory); copying from there");
  }
  const double cached = CachedShare(offset, bytes);
  if (cached == 1) return Route::kCached;
  if (cached > 0.5) return Route::kBuffered;
  std::call_once(direct_once_, [&] { OpenDirect(fallbacks); });
  return direct_works_ ? Route::kDirect : Route::kBuffered;
}

void LocalFile::OpenDirect(Fallbacks& fallbacks) const {
  // Through the descriptor, since the path may name another file by now.
  const std::string same_file = absl::StrCat("/proc/self/fd/", fd_.get());
  direct_fd_ = Descriptor(open(same_file.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT));
  direct_works_ = direct_fd_.valid();
  if (!direct_fd_.valid()) GiveUpDirect(errno, fallbacks);
}

void LocalFile::GiveUpDirect(int error, Fallbacks& fallbacks) const {
  direct_works_ = false;
  fallbacks.Add(
      absl::StrCat("direct I/O refused (", ErrnoText(error), "); reading through the page cache"));
}

absl::Status LocalFile::CheckUnchanged() const {
  if (watch_mappings_) {
    const std::scoped_lock lock(lease_mutex_);
    if (WritersOf(fd_.get(), medium_) == Writers::kSome) WL_RETURN_IF_ERROR(CheckNotMapped());
  }
  if (medium_ == Medium::kNetwork) {
    // Else fstat may give times that this machine has cached for up to a minute.
    struct statx fresh{};
    statx(fd_.get(), "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &fresh);
  }
  struct stat now{};
  if (fstat(fd_.get(), &now) != 0) return ReadError(0, errno);
  const auto same = [](const timespec& a, const timespec& b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
  };
  // A writer can put mtime back, as `cp -p` does, but not ctime. That also moves when the file
  // gains or loses a name, which is harmless: a new checkpoint may be renamed over this one.
  if (now.st_size == opened_.st_size && same(now.st_mtim, opened_.st_mtim) &&
      (same(now.st_ctim, opened_.st_ctim) || now.st_nlink != opened_.st_nlink)) {
    return absl::OkStatus();
  }
  return absl::DataLossError(
      absl::StrCat(Printable(path_), now.st_size < opened_.st_size ? " was truncated" : " changed",
                   " while it was being read; load it when nothing is writing to it"));
}

LocalRead::LocalRead(const File& file, Route route, uint64_t offset, Scatter into)
    : file_(&dynamic_cast<const LocalFile&>(file)),
      direct_(route == Route::kDirect),
      offset_(offset),
      into_(ToIovecs(into)) {
  if (!direct_ && file_->medium_ == Medium::kDisk) {
    fetch_ = HugeFetch(fd(), offset, TotalBytes(into_));
  }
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
