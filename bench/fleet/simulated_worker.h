#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

// A stand-in for a worker that takes one load through control.proto, with states of a real worker's
// size and frequency. It scans for real, but plans nothing and moves no bytes: its caller says
// how fast it reads, and when it is full. Thread-safe.
class SimulatedWorker {
 public:
  using Send = std::function<void(const internal::WorkerMessage&)>;

  // Says whether a block of a task can be read now.
  using MayRead = absl::FunctionRef<bool(const internal::Task&, uint64_t block)>;

  static std::string IdOf(uint32_t index) { return absl::StrCat("node", index); }

  // Sends its first state.
  SimulatedWorker(uint32_t index, int devices, Send send);

  void Handle(const internal::Command& command, absl::Time now);
  // Reads the next block of its orders, if there is one and it may. Returns whether it has.
  bool ReadNext(MayRead may_read);
  // Call either at least ten times a second. The second spreads its reads evenly over `staging`,
  // and is full after that.
  void Tick(absl::Time now, bool full);
  void Tick(absl::Time now, absl::Duration staging);

  // These two are for when no other call is running. The first has the monotonic clock's seconds
  // when each kind of command first came, and when "scanned" and "staged" were sent.
  const std::map<std::string, double>& marks() const { return marks_; }
  const internal::Orders& first_orders() const { return first_orders_; }

 private:
  void Follow(const internal::Orders& orders);
  bool Read(MayRead may_read);
  void Report(absl::Time now, bool full);
  void Mark(std::string_view event);
  void SendState();

  const Send send_;
  std::mutex mutex_;
  internal::WorkerMessage message_;
  internal::WorkerState& state_ = *message_.mutable_state();
  absl::Time now_;
  absl::Time said_;
  absl::Time began_ = absl::InfiniteFuture();
  internal::Orders first_orders_;
  internal::Orders orders_;
  std::map<uint64_t, uint64_t> next_blocks_;  // By task.
  size_t hosts_ = 0;
  uint64_t blocks_given_ = 0;
  uint64_t blocks_done_ = 0;
  std::map<std::string, double> marks_;
};

}  // namespace weightlift
