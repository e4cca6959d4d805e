#include "worker/exchange/readers.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <new>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/status.h"
#include "worker/exchange/inbox.h"

namespace weightlift {
namespace {

using Clock = std::chrono::steady_clock;

constexpr uint32_t kMaxReaders = 16;
// Few reads are in flight on slow storage, so that blocks arrive one by one, are passed on while
// others are read, and can still be given to another host. Two keep it busy.
constexpr uint32_t kFewestReads = 2;
constexpr std::chrono::milliseconds kQuickRead(150);
// How long the end of an exchange waits for the reads in flight.
constexpr std::chrono::milliseconds kGrace(250);

constexpr Activity kAwaitReadTaskActivity{"wait for work", Cost::kNothing};
// Costs nothing here: the time counts for the stages of the blocks that hold the slots.
constexpr Activity kAwaitSlotActivity{"wait for staging", Cost::kNothing};

}  // namespace

// The state of all reader threads. It is shared, so that a thread left behind in a read keeps it.
class Readers::Shared : public std::enable_shared_from_this<Shared> {
 public:
  explicit Shared(Options options)
      : options_(std::move(options)),
        block_bytes_(options_.plan.staging().block_bytes),
        in_read_(std::min(kMaxReaders, options_.plan.staging().read_slots)) {
    for (uint32_t source_id = 0; source_id < options_.plan.source_map().size(); ++source_id) {
      wants_.emplace_back(options_.plan, source_id, options_.plan.AllDevices());
    }
  }

  size_t threads() const { return in_read_.size(); }

  void Run(size_t thread) {
    absl::Status status;
    try {
      Track track(options_.recorder, ThreadRole::kReading, absl::StrCat("reader ", thread));
      const std::unique_ptr<BlockFetcher> reader = options_.source->NewFetcher(stop_.get_token());
      while (status.ok()) status = Serve(thread, track, *reader);
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError("the worker is out of memory");
    }
    // The first thread to stop is not in a read, and so is waited for.
    if (stop_.request_stop()) options_.fail(status);
  }

  void Follow(const internal::Orders& orders) {
    std::unique_lock lock(mutex_);
    const absl::Status status = read_schedule_.Follow(orders, options_.plan);
    changed_.notify_all();
    lock.unlock();
    if (!status.ok()) options_.fail(status);
  }

  void Begin() {
    const std::scoped_lock lock(mutex_);
    begun_ = true;
    changed_.notify_all();
  }

  void Report(internal::ExchangeState& state) const {
    const std::scoped_lock lock(mutex_);
    read_schedule_.Report(state);
    state.set_reads(std::ranges::count(in_read_, true));
    state.mutable_rates()->set_read_bytes(first_reads_.bytes);
    state.mutable_rates()->set_read_seconds(
        std::chrono::duration<double>(first_reads_.time).count());
  }

  // Returns, by thread, whether it is to be left behind.
  std::vector<bool> Stop() {
    stop_.request_stop();
    std::unique_lock lock(mutex_);
    const auto quiet = [&] { return std::ranges::count(in_read_, true) == 0; };
    if (!options_.source->may_hang()) changed_.wait(lock, quiet);
    changed_.wait_for(lock, kGrace, quiet);
    return in_read_;
  }

 private:
  // The reads until storage first stood idle for want of staging. Later ones would overstate a
  // store that is shared, since the hosts then no longer read at the same time.
  struct FirstReads {
    void Add(uint64_t read, bool is_last) {
      if (ended) return;
      const Clock::time_point now = Clock::now();
      bytes += read;
      time += now - std::exchange(since, now);
      ended = starved && is_last;
    }

    uint64_t bytes = 0;
    Clock::duration time{};  // For which any of them was under way.
    Clock::time_point since;
    bool starved = false;
    bool ended = false;
  };

  static absl::Status Stopped() { return absl::CancelledError("the exchange has ended"); }

  // Reads and passes on one block. The slot is taken before the read task, so that what cannot
  // start yet can be stolen.
  absl::Status Serve(size_t thread, Track& track, BlockFetcher& reader) {
    const std::stop_token stop = stop_.get_token();
    std::unique_lock lock(mutex_);
    const auto may_start = [&] {
      return begun_ && busy_ < depth_ && unfinished_ < most_unfinished_ && read_schedule_.HasNext();
    };
    if (!may_start()) {
      const ScopedSpan scoped_span(track, kAwaitReadTaskActivity);
      changed_.wait(lock, stop, may_start);
    }
    ++busy_;
    first_reads_.starved = first_reads_.starved || !options_.slots->HasFree();
    lock.unlock();
    ReadBlock block{.slot = options_.slots->Take(track, kAwaitSlotActivity, stop)};
    if (block.slot == nullptr) return Stopped();
    const std::vector<BlockCopy> block_copies = StartReadTask(reader, block.read_task);
    block.block_copies = block_copies;
    if (!block_copies.empty()) WL_RETURN_IF_ERROR(Fetch(thread, track, reader, block));
    lock.lock();
    --busy_;
    changed_.notify_all();
    lock.unlock();
    if (block.receipt != nullptr) options_.pass_on(block, track, stop);
    return absl::OkStatus();
  }

  // Gives the block a receipt, unless nothing is left to do with it.
  absl::Status Fetch(size_t thread, Track& track, BlockFetcher& reader, ReadBlock& block) {
    WL_ASSIGN_OR_RETURN(const uint64_t bytes,
                        reader.Prepare(options_.plan, block.read_task, block.block_copies));
    const ScopedSpan scoped_span(track, options_.source->activity(), bytes);
    if (options_.inbox != nullptr) {
      WL_ASSIGN_OR_RETURN(const bool in_place, options_.inbox->ReadInPlace(block, reader));
      if (in_place) {
        Finish(block.read_task);
        const std::scoped_lock lock(mutex_);
        Pace(/*at_hand=*/true, /*quick=*/true);
        return absl::OkStatus();
      }
    }
    WL_RETURN_IF_ERROR(Read(thread, reader, block.slot.get(), bytes));
    // Only now, so that a block whose read has failed is never reported as done.
    block.receipt = {this, [self = shared_from_this(), read_task = block.read_task](void*) {
                       self->Finish(read_task);
                     }};
    return absl::OkStatus();
  }

  // Starts the next block that any host wants bytes of. Returns no block copies if there is none.
  std::vector<BlockCopy> StartReadTask(BlockFetcher& reader, ReadTask& read_task) {
    while (!stop_.stop_requested()) {
      {
        const std::scoped_lock lock(mutex_);
        if (!read_schedule_.HasNext()) break;
        read_task = read_schedule_.Start();
        reader.Announce(options_.plan, read_task);
        ++unfinished_;
      }
      std::vector<BlockCopy> block_copies = CopiesOf(read_task);
      if (!block_copies.empty()) return block_copies;
      reader.Skip();
      Finish(read_task);
    }
    return {};
  }

  std::vector<BlockCopy> CopiesOf(const ReadTask& read_task) const {
    if (options_.inbox != nullptr && read_task.only_for == options_.inbox->host()) {
      return options_.inbox->Lacking(read_task.source_id, read_task.block);
    }
    std::vector<BlockCopy> block_copies = wants_[read_task.source_id].In(read_task.block);
    std::erase_if(block_copies, [&](const BlockCopy& block_copy) {
      return read_task.only_for.has_value() &&
             !std::ranges::binary_search(block_copy.want->hosts, *read_task.only_for);
    });
    return block_copies;
  }

  absl::Status Read(size_t thread, BlockFetcher& reader, std::byte* slot, uint64_t bytes) {
    std::unique_lock lock(mutex_);
    if (stop_.stop_requested()) return Stopped();
    const Clock::time_point started = Clock::now();
    if (std::ranges::count(in_read_, true) == 0) first_reads_.since = started;
    in_read_[thread] = true;
    lock.unlock();
    const absl::Status status = reader.Read({slot, block_bytes_});
    const bool quick = Clock::now() - started < kQuickRead;
    lock.lock();
    in_read_[thread] = false;
    first_reads_.Add(bytes, /*is_last=*/std::ranges::count(in_read_, true) == 0);
    Pace(reader.is_at_hand(), quick);
    changed_.notify_all();
    return stop_.stop_requested() ? Stopped() : status;
  }

  // With the mutex held.
  void Pace(bool at_hand, bool quick) {
    depth_ =
        at_hand ? cores_ : std::clamp(quick ? depth_ + 1 : depth_ - 1, fewest_reads_, kMaxReaders);
    // Blocks that are read further ahead would only drop out of the CPU's cache.
    most_unfinished_ = at_hand && options_.on_one_machine ? 2 * cores_ : UINT32_MAX;
  }

  void Finish(const ReadTask& read_task) {
    const std::scoped_lock lock(mutex_);
    if (unfinished_-- == most_unfinished_) changed_.notify_one();
    if (read_schedule_.Finish(read_task) && !stop_.stop_requested()) options_.changed();
  }

  const Options options_;
  const uint64_t block_bytes_;
  std::deque<Wants> wants_;  // By source id.
  std::stop_source stop_;

  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  ReadSchedule read_schedule_;
  bool begun_ = false;
  // An object store is quick only with many reads in flight.
  const uint32_t fewest_reads_ = options_.plan.plan().remote() ? kMaxReaders : kFewestReads;
  uint32_t depth_ = fewest_reads_;
  uint32_t busy_ = 0;
  const uint32_t cores_ = std::clamp<uint32_t>(UsableCores(), kFewestReads, kMaxReaders);
  uint32_t unfinished_ = 0;
  uint32_t most_unfinished_ = UINT32_MAX;
  std::vector<bool> in_read_;  // By thread.
  FirstReads first_reads_;
};

Readers::Readers(Options options) : shared_(std::make_shared<Shared>(std::move(options))) {
  try {
    for (size_t i = 0; i < shared_->threads(); ++i) {
      threads_.emplace_back([shared = shared_, i] { shared->Run(i); });
    }
  } catch (...) {
    Stop();
    throw;
  }
}

Readers::~Readers() { Stop(); }

void Readers::Stop() {
  const std::vector<bool> hanging = shared_->Stop();
  for (size_t i = 0; i < threads_.size(); ++i) {
    hanging[i] ? threads_[i].detach() : threads_[i].join();
  }
}

void Readers::Follow(const internal::Orders& orders) { shared_->Follow(orders); }
void Readers::Begin() { shared_->Begin(); }
void Readers::Report(internal::ExchangeState& state) const { shared_->Report(state); }

}  // namespace weightlift
