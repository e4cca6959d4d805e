#include "worker/exchange/storage_source.h"

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "base/status.h"
#include "loader/pipeline/pipeline.h"

namespace weightlift {
namespace {

// How many ranges of one block are read at once.
constexpr int kDepth = 8;

// The BlockSource of a host, which reads the checkpoint's files and counts the bytes by route.
class StorageSource final : public BlockSource {
 public:
  StorageSource(Storage& storage, FileOpener open) : storage_(storage), open_(std::move(open)) {}

  bool may_hang() const override { return true; }
  const Activity& activity() const override { return kReadActivity; }
  std::unique_ptr<BlockFetcher> NewFetcher() override { return std::make_unique<Reader>(*this); }

  void Count(v1::HostReport& counts) const override {
    const std::scoped_lock lock(mutex_);
    counts.set_storage_bytes(counts_.total());
    counts.set_cached_bytes(counts_.cached);
    counts.set_direct_bytes(counts_.direct);
    counts.set_buffered_bytes(counts_.buffered);
    for (std::string& note : fallbacks_.notes()) counts.add_fallbacks(std::move(note));
  }

 private:
  // A reader of the wanted ranges of a block, up to kDepth at once.
  class Reader final : public BlockFetcher {
   public:
    explicit Reader(StorageSource& source) : source_(source) {}

    absl::StatusOr<uint64_t> Prepare(const ExchangePlan& plan, const ReadTask& read_task,
                                 std::span<const BlockCopy> block_copies) override {
      WL_ASSIGN_OR_RETURN(file_, source_.open_(plan.FileOf(read_task.block)));
      if (queue_ == nullptr) queue_ = source_.storage_.NewQueue(kDepth, source_.fallbacks_);
      start_ = plan.RangeOf(read_task.block).begin;
      ranges_ = RangesToRead(block_copies, plan.plan().max_gap());
      uint64_t bytes = 0;
      for (const Range& range : ranges_) bytes += range.size();
      return bytes;
    }

    absl::Status Read(std::span<std::byte> slot, const std::stop_token& stop) override {
      absl::Status status = ReadRanges(slot, stop);
      if (!status.ok()) queue_.reset();  // Waits for the reads that are left.
      return status.ok() ? file_->CheckUnchanged() : status;
    }

   private:
    absl::Status ReadRanges(std::span<std::byte> slot, const std::stop_token& stop) {
      const std::stop_callback abort(stop, [this] { queue_->Abort(); });
      int queued = 0;
      for (Range range : ranges_) {
        Route route = file_->RouteFor(start_ + range.begin, range.size(), source_.fallbacks_);
        if (route == Route::kDirect && slot.size() < kPageBytes) route = Route::kBuffered;
        if (route == Route::kDirect) {
          range = {RoundDown(range.begin, kPageBytes), RoundUp(range.end, kPageBytes)};
        }
        source_.Add(*file_, route, std::min(range.end, file_->size() - start_) - range.begin);
        const std::span<std::byte> into = slot.subspan(range.begin, range.size());
        if (route == Route::kCached) {
          WL_RETURN_IF_ERROR(file_->ReadInto(start_ + range.begin, into));
          continue;
        }
        int tag = queued;
        if (queued < kDepth) {
          ++queued;
        } else {
          WL_ASSIGN_OR_RETURN(tag, queue_->Wait());
        }
        WL_RETURN_IF_ERROR(queue_->Submit(tag, *file_, route, start_ + range.begin, {&into, 1}));
      }
      for (; queued > 0; --queued) WL_RETURN_IF_ERROR(queue_->Wait().status());
      return absl::OkStatus();
    }

    StorageSource& source_;
    const File* file_ = nullptr;
    uint64_t start_ = 0;
    std::vector<Range> ranges_;
    std::unique_ptr<ReadQueue> queue_;
  };

  void Add(const File& file, Route route, uint64_t bytes) {
    const std::scoped_lock lock(mutex_);
    counts_.Add(file, route, bytes);
  }

  Storage& storage_;
  const FileOpener open_;
  Fallbacks fallbacks_;
  mutable std::mutex mutex_;
  ReadCounts counts_;
};

}  // namespace

std::shared_ptr<BlockSource> NewStorageSource(Storage& storage, FileOpener open) {
  return std::make_shared<StorageSource>(storage, std::move(open));
}

}  // namespace weightlift
