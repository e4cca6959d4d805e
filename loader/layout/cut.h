// The geometry of shards.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "loader/checkpoint/dims.h"
#include "loader/checkpoint/dtype.h"
#include "loader/layout/mesh.h"

namespace weightlift {

struct TensorBox {
  Dims origin;
  Dims extent;
};

// A box of a stored tensor, and its place in a shard. Never empty.
struct Fill {
  Dims from;
  Dims to;
  Dims extent;
};

// One device's part of a tensor.
struct Shard {
  Dims shape;
  // They tile the shard.
  absl::InlinedVector<Fill, 1> fills;
};

struct DimSplit {
  uint32_t dim = 0;
  // Outermost first.
  std::vector<MeshAxis> axes;
  // Multiples of the granule that add up to the dimension.
  std::vector<uint64_t> segments;
  uint64_t granule = 1;
};

// How tensors of one type and shape are divided. Shards are worked out when asked for, so a cut
// costs the same for any number of devices.
struct Cut {
  DType dtype = DType::kU8;
  Dims shape;
  // Each of another dimension.
  std::vector<DimSplit> splits;
  // If not empty, in place of those: each global device's box, if it has one.
  std::vector<std::optional<TensorBox>> boxes;

  Shard ShardOn(uint32_t global_device) const;

  // Where the shard starts in the tensor; with segments, where its first box does. As in DTensor, a
  // dimension of which the device has nothing starts at its end.
  Dims OriginOn(uint32_t global_device) const;

  // Rounded down, which matters only for a shard that planning refuses.
  uint64_t BytesOf(const Shard& shard) const {
    return ElementCount(shard.shape) * DTypeBits(dtype) / 8;
  }
};

}  // namespace weightlift
