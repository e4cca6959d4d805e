#pragma once

#include <cstdint>
#include <vector>

#include "loader/layout/cut.h"
#include "loader/plan/strided_copy.h"

namespace weightlift {

// The devices that have the same shard of a tensor.
struct Replicas {
  Shard shard;
  // Global, in rising order.
  std::vector<uint32_t> devices;
};

// The different shards that these global devices have, without empty ones. Unless the cut lists
// its boxes, they share no element.
std::vector<Replicas> ReplicasOf(const Cut& cut, Range devices);

}  // namespace weightlift
