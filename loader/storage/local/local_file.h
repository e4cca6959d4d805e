#pragma once

#include <sys/stat.h>
#include <sys/uio.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "loader/storage/local/cache_probe.h"
#include "loader/storage/local/huge_fetch.h"
#include "loader/storage/local/medium.h"
#include "loader/storage/storage.h"

namespace weightlift {

// A File on a mounted file system. It picks each read's route by what the page cache holds.
class LocalFile final : public File {
 public:
  // `fd` is open on a regular file, which `opened` describes.
  LocalFile(std::string path, Descriptor fd, const struct stat& opened);

  // Waits for writes under way; call it before any other use. DATA_LOSS if the file is being
  // written to. After this, CheckUnchanged notices what is written.
  absl::Status Settle();

  const std::string& path() const override { return path_; }
  absl::StatusOr<std::string> RealPath() const override;
  uint64_t size() const override { return opened_.st_size; }
  const std::string& identity() const override { return identity_; }
  std::string stamp() const override;
  bool in_memory() const override { return medium_ == Medium::kMemory; }
  // FUSE mostly leads to a network.
  bool shared() const override { return medium_ == Medium::kNetwork || medium_ == Medium::kFuse; }
  double CachedShare() const override;
  absl::Status Read(uint64_t offset, Scatter into) const override;
  Route RouteFor(uint64_t offset, uint64_t bytes, Fallbacks& fallbacks) const override;
  absl::Status CheckUnchanged() const override;

 private:
  friend class LocalRead;

  // Reads what is left of `into` once its first `done` bytes are filled, up to `end`.
  absl::Status ReadRest(uint64_t offset, std::vector<iovec> into, uint64_t done,
                        uint64_t end) const;
  absl::Status ReadError(uint64_t offset, int error) const;
  absl::Status CheckNotMapped() const;
  double CachedShare(uint64_t offset, uint64_t bytes) const;
  void OpenDirect(Fallbacks& fallbacks) const;
  void GiveUpDirect(int error, Fallbacks& fallbacks) const;

  std::string path_;
  Descriptor fd_;
  struct stat opened_;
  Medium medium_;
  std::string identity_;
  // Whether CheckUnchanged must itself look for a new mapping.
  bool watch_mappings_ = false;
  mutable std::mutex lease_mutex_;

  // Set up on first use, since a scan needs neither.
  mutable std::once_flag probe_once_;
  mutable std::optional<CacheProbe> probe_;
  mutable std::once_flag direct_once_;
  mutable Descriptor direct_fd_;
  mutable std::atomic<bool> direct_works_ = false;
};

// One read of a queue: the arguments of its system call, and what becomes of the result.
class LocalRead {
 public:
  LocalRead() = default;
  // `file` is a LocalFile.
  LocalRead(const File& file, Route route, uint64_t offset, Scatter into);

  int fd() const { return (direct_ ? file_->direct_fd_ : file_->fd_).get(); }
  bool direct() const { return direct_; }
  uint64_t offset() const { return offset_; }
  const std::vector<iovec>& into() const { return into_; }
  // The prefetch to run before the read.
  const HugeFetch& fetch() const { return fetch_; }

  // Takes the bytes read or a negated errno. Whatever the call left undone, through a short count
  // or by refusing direct I/O, is read now.
  absl::Status Complete(int64_t result, Fallbacks& fallbacks) const;

 private:
  const LocalFile* file_ = nullptr;
  bool direct_ = false;
  uint64_t offset_ = 0;
  std::vector<iovec> into_;
  HugeFetch fetch_;
};

}  // namespace weightlift
