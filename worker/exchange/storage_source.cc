#include "worker/exchange/storage_source.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "base/status.h"
#include "loader/pipeline/block_reader.h"
#include "worker/exchange/whole_files.h"

namespace weightlift {
namespace {

// How many ranges of one block are read at once.
constexpr int kDepth = 8;

// A BlockSource that reads the checkpoint's files.
class StorageSource final : public BlockSource {
 public:
  StorageSource(std::shared_ptr<Storage> storage, FileOpener open, FileChecks::Options checks)
      : storage_(std::move(storage)),
        open_(std::move(open)),
        checks_(storage_, std::move(checks)) {}

  bool may_hang() const override { return true; }
  const Activity& activity() const override { return kReadActivity; }
  std::unique_ptr<BlockFetcher> NewFetcher(const std::stop_token& stop) override {
    return std::make_unique<Fetcher>(*this, stop);
  }

  void Count(internal::ExchangeState& state) const override {
    *state.mutable_file_outcomes() = checks_.Outcomes();
    v1::HostReport& counts = *state.mutable_counts();
    const std::scoped_lock lock(mutex_);
    counts_.Report(counts);
    counts.set_in_place_bytes(in_place_bytes_);
    for (std::string& note : fallbacks_.notes()) counts.add_fallbacks(std::move(note));
  }

 private:
  // Gives a BlockReader the ranges of each block that some host wants.
  class Fetcher final : public BlockFetcher {
   public:
    Fetcher(StorageSource& source, std::stop_token stop)
        : source_(source), stop_(std::move(stop)) {}

    void Announce(const ExchangePlan& plan, const ReadTask& read_task) override {
      index_ = plan.FileOf(read_task.block);
      turn_ = source_.whole_files_.Start(plan, read_task);
    }

    void Skip() override {
      if (turn_ == WholeFiles::Turn::kNone) return;
      source_.whole_files_.Break(index_);
      if (OrderedPass* pass = source_.checks_.PassOf(index_)) pass->Abandon();
    }

    absl::StatusOr<uint64_t> Prepare(const ExchangePlan& plan, const ReadTask& read_task,
                                     std::span<const BlockCopy> block_copies) override {
      WL_ASSIGN_OR_RETURN(file_, source_.open_(index_));
      direct_ = plan.staging().block_bytes >= kPageBytes;
      start_ = plan.RangeOf(read_task.block).begin;
      ranges_ = RangesToRead(block_copies, plan.plan());
      JoinPass(plan.RangeOf(read_task.block));
      uint64_t bytes = 0;
      routes_.clear();
      for (const Range& range : ranges_) {
        bytes += range.size();
        routes_.push_back(Reader().RouteFor(*file_, {start_ + range.begin, start_ + range.end}));
      }
      return bytes;
    }

    bool is_at_hand() const override {
      return std::cmp_equal(std::ranges::count(routes_, Route::kCached), routes_.size());
    }

    absl::Status Read(std::span<std::byte> slot) override {
      WL_RETURN_IF_ERROR(Conclude(ReadRanges(Reader(), slot), 0));
      if (pass_ == nullptr) return absl::OkStatus();
      const Range window{start_, start_ + ranges_.front().end};
      absl::Status status = pass_->Offer(window, std::array{slot.first(window.size())}, stop_);
      status.Update(pass_->HasTaken(window.end, /*wait=*/true, stop_).status());
      return status;
    }

    absl::StatusOr<bool> ReadInPlace(std::span<const Spot> spots) override {
      // Even from the page cache, a read of a shared file may have to ask the server.
      if (file_->shared() || !is_at_hand() || pass_ != nullptr) return false;
      absl::Status status;
      uint64_t bytes = 0;
      while (!spots.empty() && status.ok()) {
        Range range{start_ + spots.front().offset, start_ + spots.front().offset};
        std::vector<std::span<std::byte>> scatter;
        for (; !spots.empty() && start_ + spots.front().offset == range.end &&
               scatter.size() < kMaxScatter;
             spots = spots.subspan(1)) {
          range.end += scatter.emplace_back(spots.front().memory).size();
        }
        status = Reader().Start(0, *file_, Route::kCached, range, scatter);
        bytes += range.size();
      }
      WL_RETURN_IF_ERROR(Conclude(status, bytes));
      return true;
    }

   private:
    // A file that is hashed on the way has its blocks read whole.
    void JoinPass(Range block) {
      const bool has_turn = turn_ != WholeFiles::Turn::kNone;
      source_.checks_.NoteRead(index_, *file_, has_turn);
      pass_ = has_turn ? source_.checks_.PassOf(index_) : nullptr;
      if (pass_ == nullptr) return;
      if (source_.whole_files_.IsBroken(index_)) return std::exchange(pass_, nullptr)->Abandon();
      if (turn_ == WholeFiles::Turn::kFirst) pass_->Expect(block);
      ranges_ = {{0, std::max(std::min(block.end, file_->size()) - start_, ranges_.back().end)}};
    }

    BlockReader& Reader() {
      if (!reader_.has_value())
        reader_.emplace(*source_.storage_, kDepth, direct_, source_.fallbacks_, stop_);
      return *reader_;
    }

    absl::Status Conclude(const absl::Status& status, uint64_t in_place_bytes) {
      {
        const std::scoped_lock lock(source_.mutex_);
        source_.counts_ += reader_->TakeCounts();
        source_.in_place_bytes_ += in_place_bytes;
      }
      if (!status.ok()) reader_.reset();  // Waits for the reads that are left.
      return status.ok() ? file_->CheckUnchanged() : status;
    }

    absl::Status ReadRanges(BlockReader& reader, std::span<std::byte> slot) {
      int tag = 0;  // Free, while there is room for a read.
      for (size_t i = 0; i < ranges_.size(); ++i) {
        if (reader.in_flight() == kDepth) {
          WL_ASSIGN_OR_RETURN(tag, reader.Wait());
        }
        const Range range{start_ + ranges_[i].begin, start_ + ranges_[i].end};
        const Route route = routes_[i];
        const Range window = WindowOf(range, route);
        const std::span<std::byte> into = slot.subspan(window.begin - start_, window.size());
        WL_RETURN_IF_ERROR(reader.Start(tag, *file_, route, window, {&into, 1}));
        if (route != Route::kCached) tag = reader.in_flight();
      }
      while (reader.in_flight() > 0) WL_RETURN_IF_ERROR(reader.Wait().status());
      return absl::OkStatus();
    }

    StorageSource& source_;
    const std::stop_token stop_;
    uint32_t index_ = 0;  // Of the file.
    WholeFiles::Turn turn_ = WholeFiles::Turn::kNone;
    const File* file_ = nullptr;
    OrderedPass* pass_ = nullptr;
    bool direct_ = false;
    uint64_t start_ = 0;
    std::vector<Range> ranges_;
    std::vector<Route> routes_;  // Of each of those.
    std::optional<BlockReader> reader_;
  };

  const std::shared_ptr<Storage> storage_;
  const FileOpener open_;
  WholeFiles whole_files_;
  FileChecks checks_;
  Fallbacks fallbacks_;
  mutable std::mutex mutex_;
  ReadCounts counts_;
  uint64_t in_place_bytes_ = 0;
};

}  // namespace

std::shared_ptr<BlockSource> NewStorageSource(std::shared_ptr<Storage> storage, FileOpener open,
                                              FileChecks::Options checks) {
  return std::make_shared<StorageSource>(std::move(storage), std::move(open), std::move(checks));
}

}  // namespace weightlift
