#include "loader/layout/cut.h"

#include <algorithm>
#include <utility>

#include "loader/base/units.h"

namespace weightlift {
namespace {

struct Chunk {
  uint64_t begin = 0;
  uint64_t size = 0;
};

// The device's chunk of a segment, in elements from the segment's start.
Chunk ChunkOf(uint64_t segment, const DimSplit& split, uint32_t device) {
  Chunk chunk{.begin = 0, .size = segment / split.granule};
  for (const MeshAxis& axis : split.axes) {
    const uint64_t full = CeilDiv(chunk.size, axis.size);
    const uint64_t skipped = std::min(chunk.size, full * axis.CoordinateOf(device));
    chunk = {.begin = chunk.begin + skipped, .size = std::min(full, chunk.size - skipped)};
  }
  return {.begin = chunk.begin * split.granule, .size = chunk.size * split.granule};
}

}  // namespace

Shard Cut::ShardOn(uint32_t global_device) const {
  if (!boxes.empty() && !boxes[global_device].has_value()) return {.shape = {0}};
  const Dims zeros(shape.size());
  const TensorBox box = boxes.empty() ? TensorBox{zeros, shape} : *boxes[global_device];
  Shard shard{.shape = box.extent};
  if (ElementCount(box.extent) > 0) {
    shard.fills.push_back({.from = box.origin, .to = zeros, .extent = box.extent});
  }
  for (const DimSplit& split : splits) {
    decltype(shard.fills) narrowed;
    uint64_t segment_begin = 0;
    uint64_t held = 0;
    for (const uint64_t segment : split.segments) {
      if (const Chunk chunk = ChunkOf(segment, split, global_device); chunk.size > 0) {
        for (Fill fill : shard.fills) {
          fill.from[split.dim] = segment_begin + chunk.begin;
          fill.to[split.dim] = held;
          fill.extent[split.dim] = chunk.size;
          narrowed.push_back(std::move(fill));
        }
        held += chunk.size;
      }
      segment_begin += segment;
    }
    shard.shape[split.dim] = held;
    shard.fills = std::move(narrowed);
  }
  return shard;
}

Dims Cut::OriginOn(uint32_t global_device) const {
  if (!boxes.empty()) return boxes[global_device].value_or(TensorBox{shape, {}}).origin;
  Dims origin(shape.size());
  for (const DimSplit& split : splits) {
    for (const uint64_t segment : split.segments) {
      const Chunk chunk = ChunkOf(segment, split, global_device);
      origin[split.dim] += chunk.size > 0 ? chunk.begin : segment;
      if (chunk.size > 0) break;
    }
  }
  return origin;
}

}  // namespace weightlift
