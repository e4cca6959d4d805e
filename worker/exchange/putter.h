#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/pipeline/weights.h"
#include "loader/plan/wants.h"
#include "transport/transport.h"

namespace weightlift {

// One thread's copies from payloads to a host's devices. Destruction waits for them.
class Putter {
 public:
  // What a Put has come to.
  struct Result {
    // If not, the shards may hold some of the payload, and need the block again.
    bool intact = true;
    // Targets in which a cast made a finite value infinite.
    std::vector<uint32_t> overflowed;
  };

  // All four outlive it.
  Putter(const Weights& weights, Fallbacks& fallbacks, Progress& progress, Track& track)
      : weights_(weights),
        fallbacks_(fallbacks),
        progress_(progress),
        track_(track),
        queues_(weights.devices().size()) {}

  // Makes the copies, whose source offsets count through `payload`, and checks the payload against
  // `label` if there is one. On return, even with an error, no copy is in flight.
  absl::StatusOr<Result> Put(std::span<const BlockCopy> block_copies, Fragments payload,
                             const std::optional<Label>& label);

 private:
  absl::StatusOr<bool> Start(std::span<const BlockCopy> block_copies, Fragments payload,
                             const std::optional<Label>& label);
  absl::Status Drain(std::vector<uint32_t>& overflowed);

  const Weights& weights_;
  Fallbacks& fallbacks_;
  Progress& progress_;
  Track& track_;
  std::vector<std::unique_ptr<CopyQueue>> queues_;  // By device, made on first use.
};

}  // namespace weightlift
