// The one form to which every layout is lowered.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "loader/layout/cut.h"

namespace weightlift {

// A tensor to load. It has a shard, perhaps an empty one, on every device.
struct Target {
  // Into Manifest::tensors.
  uint32_t tensor = 0;
  // Into Sharding::cuts.
  uint32_t cut = 0;
};

struct Sharding {
  // In the manifest's order.
  std::vector<Target> targets;
  // A model has many tensors but few kinds of them, and planning works kind by kind.
  std::vector<Cut> cuts;
  // As Mesh::Parse reads it.
  std::string mesh;
  std::vector<std::string> warnings;
};

}  // namespace weightlift
