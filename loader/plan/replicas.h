#pragma once

#include <cstdint>
#include <vector>

#include "loader/layout/shard_spec.h"
#include "loader/plan/strided_copy.h"

namespace weightlift {

// The devices that have one box of a tensor, at the same place in shards of the same shape.
struct Replicas {
  Fill fill;
  Dims shard_shape;
  // Global device numbers, in rising order.
  std::vector<uint32_t> devices;
};

// The different boxes that these global devices have. They share no element, unless the shard spec
// lists views.
std::vector<Replicas> ReplicasOf(const ShardSpec& spec, Range devices);

}  // namespace weightlift
