// The one form to which every layout is lowered.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "loader/checkpoint/manifest.h"
#include "loader/layout/shard_spec.h"

namespace weightlift {

// A tensor to load. It has a shard, perhaps an empty one, on each device that its shard spec is on.
struct Target {
  // An index into Manifest::tensors. For joined tensors, the lowest of their indexes.
  uint32_t tensor = 0;
  // An index into Sharding::shard_specs.
  uint32_t spec = 0;
  // If it is renamed or joined, the result as if it had been stored so: its pieces are those of its
  // parts. No piece belongs to two targets.
  std::shared_ptr<const StoredTensor> made;

  const StoredTensor& In(const Manifest& manifest) const {
    return made != nullptr ? *made : manifest.tensors()[tensor];
  }
};

// The tensors to load, and how each is divided among the job's devices.
struct Sharding {
  // In the manifest's order.
  std::vector<Target> targets;
  // A model has many tensors but few kinds of them, and planning works kind by kind. The targets of
  // a shard spec have the same stored type too.
  std::vector<ShardSpec> shard_specs;
  // How many stored tensors are in no target.
  uint64_t skipped = 0;
  // The targets that the load's dtype leaves in F32 for their precision.
  std::vector<uint32_t> kept_f32;
  // As Mesh::Parse reads it.
  std::string mesh;
  std::vector<std::string> warnings;
};

}  // namespace weightlift
