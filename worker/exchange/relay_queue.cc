#include "worker/exchange/relay_queue.h"

#include <algorithm>
#include <new>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/no_thread.h"
#include "base/parallel.h"

namespace weightlift {
namespace {

constexpr size_t kMostRelayThreads = 4;

constexpr Activity kAwaitChunkActivity{"wait for work", Cost::kNothing};

}  // namespace

RelayQueue::RelayQueue(const ChunkSender& sender, std::shared_ptr<Recorder> recorder,
                       std::function<void(const absl::Status&)> fail)
    : sender_(sender), recorder_(std::move(recorder)), fail_(std::move(fail)) {}

void RelayQueue::Add(const ChunkHeader& header, const Weights& weights) {
  std::unique_lock lock(mutex_);
  if (refusing_) return;
  ++taken_;
  queue_.push_back(header);
  added_.notify_one();
  if (threads_.size() >=
      std::min<size_t>({queue_.size(), static_cast<size_t>(UsableCores()), kMostRelayThreads}))
    return;
  try {
    threads_.emplace_back([this, &weights, thread = threads_.size()](const std::stop_token& stop) {
      Run(stop, weights, thread);
    });
  } catch (const std::system_error& error) {
    if (!threads_.empty()) return;
    lock.unlock();
    fail_(NoThread(error));
  }
}

void RelayQueue::Begin() {
  const std::scoped_lock lock(mutex_);
  begun_ = true;
  added_.notify_all();
}

void RelayQueue::Clear() {
  const std::scoped_lock lock(mutex_);
  *ended_ += std::exchange(queue_, {}).size();
}

void RelayQueue::SetRefusing(bool refusing) {
  const std::scoped_lock lock(mutex_);
  refusing_ = refusing;
  if (refusing) *ended_ += std::exchange(queue_, {}).size();
}

void RelayQueue::Report(internal::ExchangeState& state) const {
  const std::scoped_lock lock(mutex_);
  state.set_relays_taken(taken_);
  state.set_relays_ended(*ended_);
}

void RelayQueue::Run(const std::stop_token& stop, const Weights& weights, size_t thread) {
  absl::Status status;
  try {
    Track track(recorder_, ThreadRole::kPutting, absl::StrCat("relay ", thread));
    Rebuilder rebuilder(weights.devices());
    while (status.ok() && !stop.stop_requested()) {
      std::unique_lock lock(mutex_);
      const auto has_work = [&] { return begun_ && !queue_.empty(); };
      if (!has_work()) {
        const ScopedSpan scoped_span(track, kAwaitChunkActivity);
        if (!added_.wait(lock, stop, has_work)) return;
      }
      const ChunkHeader header = queue_.front();
      queue_.pop_front();
      lock.unlock();
      const std::shared_ptr<void> receipt(this, [ended = ended_](void*) { ++*ended; });
      status = sender_.Relay(header, weights, rebuilder, receipt, track, stop);
    }
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the worker is out of memory");
  }
  if (!status.ok()) fail_(status);
}

}  // namespace weightlift
