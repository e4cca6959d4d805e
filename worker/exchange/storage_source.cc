#include "worker/exchange/storage_source.h"

#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "base/status.h"
#include "loader/pipeline/block_reader.h"

namespace weightlift {
namespace {

// How many ranges of one block are read at once.
constexpr int kDepth = 8;

// A BlockSource that reads the checkpoint's files.
class StorageSource final : public BlockSource {
 public:
  StorageSource(std::shared_ptr<Storage> storage, FileOpener open)
      : storage_(std::move(storage)), open_(std::move(open)) {}

  bool may_hang() const override { return true; }
  const Activity& activity() const override { return kReadActivity; }
  std::unique_ptr<BlockFetcher> NewFetcher() override { return std::make_unique<Fetcher>(*this); }

  void Count(v1::HostReport& counts) const override {
    const std::scoped_lock lock(mutex_);
    counts_.Report(counts);
    for (std::string& note : fallbacks_.notes()) counts.add_fallbacks(std::move(note));
  }

 private:
  // Gives a BlockReader the ranges of each block that some host wants.
  class Fetcher final : public BlockFetcher {
   public:
    explicit Fetcher(StorageSource& source) : source_(source) {}

    absl::StatusOr<uint64_t> Prepare(const ExchangePlan& plan, const ReadTask& read_task,
                                     std::span<const BlockCopy> block_copies) override {
      WL_ASSIGN_OR_RETURN(file_, source_.open_(plan.FileOf(read_task.block)));
      start_ = plan.RangeOf(read_task.block).begin;
      ranges_ = RangesToRead(block_copies, plan.plan());
      uint64_t bytes = 0;
      for (const Range& range : ranges_) bytes += range.size();
      return bytes;
    }

    absl::Status Read(std::span<std::byte> slot, const std::stop_token& stop) override {
      if (!reader_.has_value()) {
        reader_.emplace(*source_.storage_, kDepth, slot.size() >= kPageBytes, source_.fallbacks_,
                        stop);
      }
      const absl::Status status = ReadRanges(*reader_, slot);
      {
        const std::scoped_lock lock(source_.mutex_);
        source_.counts_ += reader_->TakeCounts();
      }
      if (!status.ok()) reader_.reset();  // Waits for the reads that are left.
      return status.ok() ? file_->CheckUnchanged() : status;
    }

   private:
    absl::Status ReadRanges(BlockReader& reader, std::span<std::byte> slot) {
      int tag = 0;  // Free, while there is room for a read.
      for (const Range& in_block : ranges_) {
        if (reader.in_flight() == kDepth) {
          WL_ASSIGN_OR_RETURN(tag, reader.Wait());
        }
        const Range range{start_ + in_block.begin, start_ + in_block.end};
        const Route route = reader.RouteFor(*file_, range);
        const Range window = WindowOf(range, route);
        const std::span<std::byte> into = slot.subspan(window.begin - start_, window.size());
        WL_RETURN_IF_ERROR(reader.Start(tag, *file_, route, window, {&into, 1}));
        if (route != Route::kCached) tag = reader.in_flight();
      }
      while (reader.in_flight() > 0) WL_RETURN_IF_ERROR(reader.Wait().status());
      return absl::OkStatus();
    }

    StorageSource& source_;
    const File* file_ = nullptr;
    uint64_t start_ = 0;
    std::vector<Range> ranges_;
    std::optional<BlockReader> reader_;
  };

  const std::shared_ptr<Storage> storage_;
  const FileOpener open_;
  Fallbacks fallbacks_;
  mutable std::mutex mutex_;
  ReadCounts counts_;
};

}  // namespace

std::shared_ptr<BlockSource> NewStorageSource(std::shared_ptr<Storage> storage, FileOpener open) {
  return std::make_shared<StorageSource>(std::move(storage), std::move(open));
}

}  // namespace weightlift
