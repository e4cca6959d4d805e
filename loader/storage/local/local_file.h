#pragma once

#include <sys/stat.h>
#include <sys/uio.h>

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "loader/storage/local/handle_keeper.h"
#include "loader/storage/local/huge_fetch.h"
#include "loader/storage/local/medium.h"
#include "loader/storage/storage.h"

namespace weightlift {

// A File on a mounted file system. It picks each read's route by what the page cache holds. If
// the process is short of descriptors it is closed between uses, and any use then fails with
// DATA_LOSS unless it finds the very same version again.
class LocalFile final : public File {
 public:
  using Handle = HandleKeeper::Handle;

  // `first` was opened at `location`, on a regular file that `opened` describes.
  LocalFile(std::string path, const std::string& location, const Handle& first,
            const struct stat& opened);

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

  absl::StatusOr<Handle> Acquire() const;
  absl::StatusOr<Handle> Reopen() const;
  absl::Status CheckSameVersion(const struct stat& found) const;
  std::string IdentityOf(const struct stat& file) const;
  // Reads what is left of `into` once its first `done` bytes are filled, up to `end`.
  absl::Status ReadRest(uint64_t offset, std::vector<iovec> into, uint64_t done,
                        uint64_t end) const;
  absl::Status ReadError(uint64_t offset, int error) const;
  absl::Status CheckNotMapped(int fd) const;
  void GiveUpDirect(int error, Fallbacks& fallbacks) const;

  std::string path_;
  HandleKeeper keeper_;
  // Where to open the file again. Empty if it stays open.
  std::string location_;
  struct stat opened_;
  Medium medium_;
  std::string identity_;
  // Whether CheckUnchanged must itself look for a new mapping.
  bool watch_mappings_ = false;
  mutable std::mutex lease_mutex_;
  mutable std::atomic<bool> direct_refused_ = false;
};

// One read of a queue: the arguments of its system call, and what becomes of the result.
class LocalRead {
 public:
  LocalRead() = default;
  // `file` is a LocalFile. The read keeps a descriptor of it open.
  static absl::StatusOr<LocalRead> Of(const File& file, Route route, uint64_t offset, Scatter into);

  int fd() const { return descriptor_->get(); }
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
  FileHandle::Shared descriptor_;
  bool direct_ = false;
  uint64_t offset_ = 0;
  std::vector<iovec> into_;
  HugeFetch fetch_;
};

}  // namespace weightlift
