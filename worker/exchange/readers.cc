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
#include "base/status.h"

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

constexpr Activity kAwaitErrandActivity{"wait for work", Cost::kNothing};
// The blocks that hold the slots count where they are.
constexpr Activity kAwaitSlotActivity{"wait for staging", Cost::kNothing};

}  // namespace

// What a thread that is left behind in a read still has.
class Readers::Shared : public std::enable_shared_from_this<Shared> {
 public:
  explicit Shared(Options options)
      : options_(std::move(options)),
        block_bytes_(options_.plan.staging().block_bytes),
        in_read_(std::min(kMaxReaders, options_.plan.staging().read_slots)) {
    for (uint32_t supply = 0; supply < options_.plan.supplies().size(); ++supply) {
      wants_.emplace_back(options_.plan, supply, options_.plan.AllDevices());
    }
  }

  size_t threads() const { return in_read_.size(); }

  void Run(size_t thread) {
    absl::Status status;
    try {
      Track track(options_.recorder, Crew::kReading, absl::StrCat("reader ", thread));
      const std::unique_ptr<BlockReader> reader = options_.source->NewReader();
      while (status.ok()) status = Serve(thread, track, *reader);
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError("the worker is out of memory");
    }
    // The first to stop is not in a read, and so is waited for.
    if (stop_.request_stop()) options_.fail(status);
  }

  void Follow(const internal::Orders& orders) {
    std::unique_lock lock(mutex_);
    const absl::Status status = agenda_.Follow(orders, options_.plan);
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
    agenda_.Report(state);
    state.set_reads(std::ranges::count(in_read_, true));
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
  static absl::Status Stopped() { return absl::CancelledError("the exchange has ended"); }

  // One block. The slot comes before the errand, so that what cannot start yet can be taken over.
  absl::Status Serve(size_t thread, Track& track, BlockReader& reader) {
    const std::stop_token stop = stop_.get_token();
    std::unique_lock lock(mutex_);
    const auto may_start = [&] { return begun_ && busy_ < depth_ && agenda_.HasNext(); };
    if (!may_start()) {
      const Stint stint(track, kAwaitErrandActivity);
      changed_.wait(lock, stop, may_start);
    }
    ++busy_;
    lock.unlock();
    ReadBlock block{.slot = options_.slots->Take(track, kAwaitSlotActivity, stop)};
    if (block.slot == nullptr) return Stopped();
    const std::vector<Portion> portions = StartErrand(block.errand);
    block.portions = portions;
    if (!portions.empty()) {
      WL_ASSIGN_OR_RETURN(const uint64_t bytes, reader.Aim(options_.plan, block.errand, portions));
      WL_RETURN_IF_ERROR(track.Do(options_.source->activity(), bytes,
                                  [&] { return Read(thread, reader, block.slot.get()); }));
      // Only now, so that a block whose read has failed is never reported as done.
      block.receipt = {this, [self = shared_from_this(), errand = block.errand](void*) {
                         self->Finish(errand);
                       }};
    }
    lock.lock();
    --busy_;
    changed_.notify_all();
    lock.unlock();
    if (!portions.empty()) options_.pass_on(block, track, stop);
    return absl::OkStatus();
  }

  // The next that anyone wants bytes of. No portions if there is none.
  std::vector<Portion> StartErrand(Errand& errand) {
    while (!stop_.stop_requested()) {
      {
        const std::scoped_lock lock(mutex_);
        if (!agenda_.HasNext()) break;
        errand = agenda_.Start();
      }
      std::vector<Portion> portions = wants_[errand.supply].In(errand.block);
      std::erase_if(portions, [&](const Portion& portion) {
        return errand.only_for.has_value() &&
               !std::ranges::binary_search(portion.want->hosts, *errand.only_for);
      });
      if (!portions.empty()) return portions;
      Finish(errand);
    }
    return {};
  }

  absl::Status Read(size_t thread, BlockReader& reader, std::byte* slot) {
    std::unique_lock lock(mutex_);
    if (stop_.stop_requested()) return Stopped();
    in_read_[thread] = true;
    lock.unlock();
    const Clock::time_point started = Clock::now();
    const absl::Status status = reader.Read({slot, block_bytes_}, stop_.get_token());
    const bool quick = Clock::now() - started < kQuickRead;
    lock.lock();
    in_read_[thread] = false;
    depth_ = std::clamp(quick ? depth_ + 1 : depth_ - 1, fewest_reads_, kMaxReaders);
    changed_.notify_all();
    return stop_.stop_requested() ? Stopped() : status;
  }

  void Finish(const Errand& errand) {
    const std::scoped_lock lock(mutex_);
    if (agenda_.Finish(errand) && !stop_.stop_requested()) options_.changed();
  }

  const Options options_;
  const uint64_t block_bytes_;
  std::deque<Wants> wants_;  // By supply.
  std::stop_source stop_;

  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  Agenda agenda_;
  bool begun_ = false;
  // An object store is quick only with many.
  const uint32_t fewest_reads_ = options_.plan.plan().remote() ? kMaxReaders : kFewestReads;
  uint32_t depth_ = fewest_reads_;
  uint32_t busy_ = 0;
  std::vector<bool> in_read_;  // By thread.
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
