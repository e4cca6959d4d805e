#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "loader/plan/host_plan.h"

namespace weightlift {

// The offset of each of a host's shards in its device's buffers, taken side by side.
//
// On a GPU, shards start at multiples of 256 bytes. In host memory they start at multiples of
// their element size, and a large run of shards that are neighbours in a file keeps its file
// offset modulo the page size, so that direct reads can land in it.
class Placement {
 public:
  explicit Placement(const HostPlan& host);
  // For shards in the caller's memory: their addresses by device, then by target.
  explicit Placement(std::vector<std::vector<uint64_t>> offsets) : offsets_(std::move(offsets)) {}

  // `device` is an index within the host. 0 for an empty shard.
  uint64_t Offset(uint32_t target, uint32_t device) const { return offsets_[device][target]; }

 private:
  std::vector<std::vector<uint64_t>> offsets_;
};

}  // namespace weightlift
