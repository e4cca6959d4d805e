#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "weightlift/internal/exchange.pb.h"
#include "worker/exchange/chunk_sender.h"

namespace weightlift {

// The chunks that a host has put and is to pass on, and the threads that do so. It holds only their
// headers, so it may grow to any length. Thread-safe, and no call waits.
class RelayQueue {
 public:
  // `sender` outlives it. `fail` is called from its threads, with no lock held.
  RelayQueue(const ChunkSender& sender, std::shared_ptr<Recorder> recorder,
             std::function<void(const absl::Status&)> fail);

  // `weights` is the same in every call, and outlives this.
  void Add(const ChunkHeader& header, const Weights& weights);
  // Nothing is passed on before this, since it is not known who is present.
  void Begin();
  // Forgets those that it has not begun. Their takers will be found lacking them.
  void Clear();
  // If `refusing`, so it does with all that come.
  void SetRefusing(bool refusing);

  void Report(internal::ExchangeState& state) const;

 private:
  void Run(const std::stop_token& stop, const Weights& weights, size_t thread);

  const ChunkSender& sender_;
  const std::shared_ptr<Recorder> recorder_;
  const std::function<void(const absl::Status&)> fail_;
  // Shared with the messages on their way.
  const std::shared_ptr<std::atomic<uint64_t>> ended_ = std::make_shared<std::atomic<uint64_t>>();

  mutable std::mutex mutex_;
  std::condition_variable_any added_;
  std::deque<ChunkHeader> queue_;
  uint64_t taken_ = 0;
  bool begun_ = false;
  bool refusing_ = false;
  std::vector<std::jthread> threads_;  // Last: they use all of the above. Started when needed.
};

}  // namespace weightlift
