#include "loader/layout/shard_spec.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace weightlift {

uint64_t DimSplit::Ways() const {
  uint64_t ways = 1;
  for (const MeshAxis& axis : axes) ways *= axis.size;
  return ways;
}

DimSlice DimSplit::SliceOf(uint64_t segment, uint32_t global_device) const {
  DimSlice chunk{.begin = 0, .size = segment / granule};
  if (repeat && chunk.size > 0 && chunk.size < Ways()) {
    uint64_t position = 0;
    for (const MeshAxis& axis : axes) {
      position = position * axis.size + axis.CoordinateOf(global_device);
    }
    return {.begin = position / (Ways() / chunk.size) * granule, .size = granule};
  }
  for (const MeshAxis& axis : axes) {
    const uint64_t full = CeilDiv(chunk.size, axis.size);
    const uint64_t skipped = std::min(chunk.size, full * axis.CoordinateOf(global_device));
    chunk = {.begin = chunk.begin + skipped, .size = std::min(full, chunk.size - skipped)};
  }
  return {.begin = chunk.begin * granule, .size = chunk.size * granule};
}

Shard ShardSpec::ShardOn(uint32_t global_device) const {
  if (!IsOn(global_device)) return {.shape = {0}};
  const Dims zeros(shape.size());
  Shard shard{.shape = shape};
  if (!views.empty()) {
    for (const View& view : views[global_device]) {
      if (ElementCount(view.box.extent) == 0) continue;
      shard.fills.push_back({view.box.origin, zeros, view.box.extent, &view});
    }
    return shard;
  }
  if (ElementCount(shape) > 0) shard.fills.push_back({.from = zeros, .to = zeros, .extent = shape});
  for (const DimSplit& split : splits) {
    decltype(shard.fills) narrowed;
    uint64_t segment_begin = 0;
    uint64_t held = 0;
    for (const uint64_t segment : split.segments) {
      if (const DimSlice chunk = split.SliceOf(segment, global_device); chunk.size > 0) {
        const uint64_t stored = CeilDiv(chunk.size, split.block);
        for (Fill fill : shard.fills) {
          fill.from[split.dim] = (segment_begin + chunk.begin) / split.block;
          fill.to[split.dim] = held;
          fill.extent[split.dim] = stored;
          narrowed.push_back(std::move(fill));
        }
        held += stored;
      }
      segment_begin += segment;
    }
    shard.shape[split.dim] = held;
    shard.fills = std::move(narrowed);
  }
  return shard;
}

Dims ShardSpec::OriginOn(uint32_t global_device) const {
  Dims origin(shape.size());
  for (const DimSplit& split : splits) {
    for (const uint64_t segment : split.segments) {
      const DimSlice chunk = split.SliceOf(segment, global_device);
      origin[split.dim] += chunk.size > 0 ? chunk.begin : segment;
      if (chunk.size > 0) break;
    }
    origin[split.dim] = CeilDiv(origin[split.dim], split.block);
  }
  return origin;
}

uint64_t ShardSpec::BytesOf(const Shard& shard) const {
  if (views.empty()) return ElementCount(shard.shape) * DTypeBits(dtype) / 8;
  uint64_t bytes = 0;
  for (const Fill& fill : shard.fills) {
    bytes += ElementCount(fill.extent) * DTypeBits(fill.view->dtype) / 8;
  }
  return bytes;
}

}  // namespace weightlift
