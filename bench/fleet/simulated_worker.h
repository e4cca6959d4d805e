#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "absl/time/time.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

// A stand-in for a worker that takes one load through control.proto, with states of a real worker's
// size and frequency. It scans for real, but plans nothing and moves no bytes: staging just takes
// its time. Thread-safe.
class SimulatedWorker {
 public:
  using Send = std::function<void(const internal::WorkerMessage&)>;

  // Sends its first state.
  SimulatedWorker(uint32_t index, int devices, absl::Duration staging, Send send);

  void Handle(const internal::Command& command);
  // Call it ten times a second.
  void Tick();

  // These two are for when no other call is running. The first has the monotonic clock's seconds
  // when each kind of command first came, and when "scanned" and "staged" were sent.
  const std::map<std::string, double>& marks() const { return marks_; }
  const internal::Orders& first_orders() const { return first_orders_; }

 private:
  void Follow(const internal::Orders& orders);
  void Work();
  void Mark(std::string_view event);
  void SendState();

  const absl::Duration staging_;
  const Send send_;
  std::mutex mutex_;
  internal::WorkerMessage message_;
  internal::WorkerState& state_ = *message_.mutable_state();
  absl::Time said_;
  absl::Time began_ = absl::InfiniteFuture();
  internal::Orders first_orders_;
  internal::Orders orders_;
  std::map<uint64_t, uint64_t> next_blocks_;  // By task.
  uint64_t blocks_given_ = 0;
  uint64_t blocks_done_ = 0;
  std::map<std::string, double> marks_;
};

}  // namespace weightlift
