#include "loader/cache/cached_file.h"

#include <atomic>
#include <utility>

#include "loader/storage/local/local_storage.h"

namespace weightlift {
namespace {

// The File of NewCachedFile.
class CachedFile final : public File {
 public:
  CachedFile(std::unique_ptr<File> local, std::string identity, std::string stamp)
      : local_(std::move(local)), identity_(std::move(identity)), stamp_(std::move(stamp)) {}

  const File* local_copy() const override { return local_.get(); }
  const std::string& path() const override { return local_->path(); }
  uint64_t size() const override { return local_->size(); }
  const std::string& identity() const override { return identity_; }
  std::string stamp() const override { return stamp_; }
  bool in_memory() const override { return local_->in_memory(); }
  bool shared() const override { return local_->shared(); }
  bool remote() const override { return true; }
  double CachedShare() const override { return local_->CachedShare(); }
  absl::Status Read(uint64_t offset, Scatter into) const override {
    return local_->Read(offset, into);
  }
  Route RouteFor(uint64_t /*offset*/, uint64_t /*bytes*/, Fallbacks& /*fallbacks*/) const override {
    return Route::kBuffered;
  }
  absl::Status CheckUnchanged() const override { return local_->CheckUnchanged(); }

 private:
  const std::unique_ptr<File> local_;
  const std::string identity_;
  const std::string stamp_;
};

// A ReadQueue that reads from a server and from the cache side by side.
class CacheQueue final : public ReadQueue {
 public:
  CacheQueue(std::unique_ptr<ReadQueue> remote, int depth, Fallbacks& fallbacks)
      : remote_(std::move(remote)), depth_(depth), fallbacks_(fallbacks) {}

  absl::Status Submit(int tag, const File& file, Route route, uint64_t offset,
                      Scatter into) override {
    const File* copy = file.local_copy();
    if (copy == nullptr) return remote_->Submit(tag, file, route, offset, into);
    if (local_ == nullptr) local_ = NewLocalStorage()->NewQueue(depth_, fallbacks_);
    ++local_reads_;
    return local_->Submit(tag, *copy, route, offset, into);
  }

  absl::StatusOr<int> Wait() override {
    if (aborted_) return absl::CancelledError("the read was given up");
    if (local_reads_ == 0) return remote_->Wait();
    --local_reads_;
    return local_->Wait();
  }

  void Abort() override {
    remote_->Abort();
    aborted_ = true;
  }

 private:
  const std::unique_ptr<ReadQueue> remote_;
  const int depth_;
  Fallbacks& fallbacks_;
  std::unique_ptr<ReadQueue> local_;
  int local_reads_ = 0;
  std::atomic<bool> aborted_ = false;
};

}  // namespace

std::unique_ptr<File> NewCachedFile(std::unique_ptr<File> local, std::string identity,
                                    std::string stamp) {
  return std::make_unique<CachedFile>(std::move(local), std::move(identity), std::move(stamp));
}

std::unique_ptr<ReadQueue> NewCacheQueue(std::unique_ptr<ReadQueue> remote, int depth,
                                         Fallbacks& fallbacks) {
  return std::make_unique<CacheQueue>(std::move(remote), depth, fallbacks);
}

}  // namespace weightlift
