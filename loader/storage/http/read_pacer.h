#pragma once

#include <cstdint>
#include <deque>
#include <mutex>

#include "absl/time/time.h"

namespace weightlift {

// The policy, for all reads of one Storage, of how large requests are and which are hedged with a
// second try beside the first. Thread-safe.
class ReadPacer {
 public:
  // A read begins. Returns into how many requests to split it: what is outstanding should occupy
  // all connections, but no request be so small that its start outweighs its bytes.
  uint64_t Admit(uint64_t bytes);
  // An admitted read has ended, in whatever way.
  void Retire(uint64_t bytes);

  // A try has brought all of its bytes.
  void Record(uint64_t bytes, absl::Duration took);

  // Whether to hedge a try for `bytes`, of which `left` are missing after `elapsed`. It must be far
  // behind recent tries of its size. If so, `left` is taken from a budget of 1% of the bytes
  // recorded, which one hedge may overdraw.
  bool TakeHedge(uint64_t bytes, uint64_t left, absl::Duration elapsed);
  // Gives back those of a hedge's bytes that did not arrive twice.
  void Refund(uint64_t bytes);

 private:
  // The size and duration of a successful try.
  struct Sample {
    uint64_t bytes = 0;
    absl::Duration took;
  };

  std::mutex mutex_;
  uint64_t outstanding_ = 0;
  std::deque<Sample> recent_;
  int64_t budget_ = 0;
};

}  // namespace weightlift
