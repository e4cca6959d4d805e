// The geometry of shards.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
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

struct DimSlice {
  uint64_t begin = 0;
  uint64_t size = 0;
};

// As v1::Split, once it has been found to suit the tensor and the mesh.
struct DimSplit {
  uint32_t dim = 0;
  // Outermost first.
  std::vector<MeshAxis> axes;
  // Multiples of the granule. Their sum, in blocks, is the dimension.
  std::vector<uint64_t> segments;
  uint64_t granule = 1;
  uint64_t block = 1;
  bool repeat = false;

  // The product of the axes' sizes.
  uint64_t Ways() const;
  // The device's chunk of a segment of this size, counted from its start and not in blocks.
  DimSlice ChunkOf(uint64_t segment, uint32_t global_device) const;
};

// The devices at these coordinates of an axis.
struct Site {
  MeshAxis axis;
  absl::InlinedVector<uint32_t, 2> coordinates;

  bool operator==(const Site&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const Site& site) {
    return H::combine(std::move(state), site.axis.stride, site.coordinates);
  }
};

// How tensors of one type and shape are divided. Shards are worked out when asked for, so a cut
// costs the same for any number of devices.
struct ShardSpec {
  // Of the shards, which is after any cast.
  DType dtype = DType::kU8;
  Dims shape;
  // Each of another dimension.
  std::vector<DimSplit> splits;
  // If not empty, in place of those: each global device's box, if it has one.
  std::vector<std::optional<TensorBox>> boxes;
  // A device must be in all of these to have the tensor.
  std::vector<Site> sites;

  bool IsOn(uint32_t global_device) const {
    return std::ranges::all_of(sites, [&](const Site& site) {
      return std::ranges::count(site.coordinates, site.axis.CoordinateOf(global_device)) > 0;
    });
  }

  // With no elements, on a device that it is not on.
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
