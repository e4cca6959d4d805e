#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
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
  // For shards in the caller's memory, whose addresses Set gives.
  Placement(size_t devices, size_t targets) : offsets_(devices, std::vector<uint64_t>(targets)) {}

  void Set(uint32_t target, uint32_t device, uint32_t view, uint64_t address) {
    (view == 0 ? offsets_[device][target] : more_views_[{target, device, view}]) = address;
  }

  // `device` is an index within the host. 0 for an empty shard.
  uint64_t Offset(uint32_t target, uint32_t device, uint32_t view = 0) const {
    return view == 0 ? offsets_[device][target] : more_views_.at({target, device, view});
  }

 private:
  std::vector<std::vector<uint64_t>> offsets_;
  absl::flat_hash_map<std::array<uint32_t, 3>, uint64_t> more_views_;
};

}  // namespace weightlift
