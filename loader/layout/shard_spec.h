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

// A rectangular region of a tensor, in elements.
struct TensorBox {
  Dims origin;
  Dims extent;
};

// A box of a stored tensor, and the layout of the caller's memory that takes it.
struct View {
  TensorBox box;
  // In elements. Empty if the view is row-major.
  Dims strides;
  DType dtype = DType::kU8;
  // Its place among the views that one device has of the tensor.
  uint32_t index = 0;
};

// A box of a stored tensor, and its place in a shard. Never empty.
struct Fill {
  Dims from;
  Dims to;
  Dims extent;
  // If set, `to` is a place in this view, which its ShardSpec owns.
  const View* view = nullptr;

  uint32_t view_index() const { return view == nullptr ? 0 : view->index; }
};

// One device's part of a tensor.
struct Shard {
  Dims shape;
  // The boxes that it is made of. They tile the shard, unless each has a view of its own.
  absl::InlinedVector<Fill, 1> fills;
};

// A range along one dimension.
struct DimSlice {
  uint64_t begin = 0;
  uint64_t size = 0;
};

// The split of one dimension over mesh axes: a v1::Split, checked against the tensor and the mesh.
struct DimSplit {
  uint32_t dim = 0;
  // Outermost first.
  std::vector<MeshAxis> axes;
  // The sizes of a fused dimension's parts, in multiples of the granule. Their sum, in blocks, is
  // the dimension.
  std::vector<uint64_t> segments;
  uint64_t granule = 1;
  uint64_t block = 1;
  bool repeat = false;

  // The product of the axes' sizes.
  uint64_t Ways() const;
  // The device's slice of a segment of this size, counted from the segment's start, not in blocks.
  DimSlice SliceOf(uint64_t segment, uint32_t global_device) const;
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

// A description of how tensors of one type and shape are divided among devices. Shards are worked
// out when asked for, so a spec costs the same for any number of devices.
struct ShardSpec {
  // The type of the shards, after any cast. Of views that differ, the one with the least range.
  DType dtype = DType::kU8;
  Dims shape;
  // At most one for each dimension.
  std::vector<DimSplit> splits;
  // If not empty, in place of `splits`: each global device's views.
  std::vector<std::vector<View>> views;
  // A device must be in all of these to have the tensor.
  std::vector<Site> sites;

  bool IsOn(uint32_t global_device) const {
    return std::ranges::all_of(sites, [&](const Site& site) {
      return std::ranges::count(site.coordinates, site.axis.CoordinateOf(global_device)) > 0;
    });
  }

  // The shard has no elements on a device that the tensor is not on.
  Shard ShardOn(uint32_t global_device) const;

  // Where the shard starts in the tensor; with segments, where its first box does. As in DTensor, a
  // dimension of which the device has nothing starts at its end.
  Dims OriginOn(uint32_t global_device) const;

  // Rounded down, which matters only for a shard that planning refuses.
  uint64_t BytesOf(const Shard& shard) const;
};

}  // namespace weightlift
