#include "loader/cache/cache_writer.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"

namespace weightlift {
namespace {

absl::Status CannotWrite(const std::string& path, int error = errno) {
  return {absl::ErrnoToStatusCode(error),
          absl::StrCat("cannot write ", Printable(path), ": ", ErrnoText(error))};
}

absl::Status MakeFolderOf(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  return error ? CannotWrite(path.parent_path(), error.value()) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<CacheWriter>> CacheWriter::TryLock(CachePlace place) {
  WL_RETURN_IF_ERROR(MakeFolderOf(place.lock));
  Descriptor lock(open(place.lock.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0664));
  if (!lock.valid()) return CannotWrite(place.lock);
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) return nullptr;
    return CannotWrite(place.lock);
  }
  // Its last holder may have removed the file, and then others lock a new one.
  struct stat held{};
  if (fstat(lock.get(), &held) != 0 || held.st_nlink == 0) return nullptr;
  return std::unique_ptr<CacheWriter>(new CacheWriter(std::move(place), std::move(lock)));
}

absl::Status CacheWriter::Start(uint64_t most) {
  if (place_.make_room != nullptr) place_.make_room();
  const std::string path = PartialPath();
  WL_RETURN_IF_ERROR(MakeFolderOf(path));
  partial_ = Descriptor(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
  struct stat found{};
  if (!partial_.valid() || fstat(partial_.get(), &found) != 0) return CannotWrite(path);
  size_ = found.st_size;
  if (size_ <= most) return absl::OkStatus();
  size_ = 0;
  return ftruncate(partial_.get(), 0) == 0 ? absl::OkStatus() : CannotWrite(path);
}

absl::Status CacheWriter::ReadBack(uint64_t offset, std::span<std::byte> into) const {
  const ssize_t got = pread(partial_.get(), into.data(), into.size(), static_cast<off_t>(offset));
  if (std::cmp_equal(got, into.size())) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("cannot read ", Printable(PartialPath()), "; remove it"));
}

absl::Status CacheWriter::Append(std::span<const std::byte> bytes) {
  const auto begin = static_cast<off_t>(size_);
  while (!bytes.empty()) {
    const ssize_t put =
        pwrite(partial_.get(), bytes.data(), bytes.size(), static_cast<off_t>(size_));
    if (put < 0 && errno == EINTR) continue;
    if (put < 0) return CannotWrite(PartialPath());
    size_ += put;
    bytes = bytes.subspan(put);
  }
  // So that Commit has little left to wait for.
  sync_file_range(partial_.get(), begin, static_cast<off_t>(size_) - begin, SYNC_FILE_RANGE_WRITE);
  return absl::OkStatus();
}

absl::StatusOr<std::string> CacheWriter::Commit(const PublishedHash& hash) {
  std::string path =
      absl::StrCat(place_.folder, "/", place_.name.empty() ? hash.Text() : place_.name);
  if (fsync(partial_.get()) != 0) {
    absl::Status error = CannotWrite(PartialPath());
    Discard();
    return error;
  }
  partial_ = Descriptor();
  if (rename(PartialPath().c_str(), path.c_str()) != 0) return CannotWrite(path);
  WL_RETURN_IF_ERROR(Link(/*replace=*/true));
  return path;
}

void CacheWriter::Discard() {
  partial_ = Descriptor();
  unlink(PartialPath().c_str());
}

absl::Status CacheWriter::Link(bool replace) const {
  const std::filesystem::path link = place_.link;
  if (link.empty() || (!replace && access(link.c_str(), F_OK) == 0)) return absl::OkStatus();
  WL_RETURN_IF_ERROR(MakeFolderOf(link));
  const std::filesystem::path target =
      (std::filesystem::path(place_.folder) / place_.name).lexically_relative(link.parent_path());
  const std::string fresh = PartialPath() + ".link";
  unlink(fresh.c_str());
  if (symlink(target.c_str(), fresh.c_str()) != 0 || rename(fresh.c_str(), link.c_str()) != 0) {
    return CannotWrite(link);
  }
  return absl::OkStatus();
}

absl::Status WriteAtomically(const std::string& path, const std::string& contents, mode_t mode) {
  WL_RETURN_IF_ERROR(MakeFolderOf(path));
  const std::string fresh = absl::StrCat(path, ".", HostName(), ".", syscall(SYS_gettid), ".tmp");
  const Descriptor file(
      open(fresh.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, mode));
  if (file.valid() &&
      std::cmp_equal(write(file.get(), contents.data(), contents.size()), contents.size()) &&
      fsync(file.get()) == 0 && rename(fresh.c_str(), path.c_str()) == 0) {
    return absl::OkStatus();
  }
  const absl::Status error = CannotWrite(path);
  unlink(fresh.c_str());
  return error;
}

}  // namespace weightlift
