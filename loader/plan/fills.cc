#include "loader/plan/fills.h"

#include <algorithm>

namespace weightlift {

std::optional<Fill> PartIn(const Dims& origin, const Dims& extent, Fill fill) {
  for (size_t dim = 0; dim < fill.extent.size(); ++dim) {
    const uint64_t begin = std::max(fill.from[dim], origin[dim]);
    const uint64_t end = std::min(fill.from[dim] + fill.extent[dim], origin[dim] + extent[dim]);
    if (begin >= end) return std::nullopt;
    fill.to[dim] += begin - fill.from[dim];
    fill.from[dim] = begin;
    fill.extent[dim] = end - begin;
  }
  return fill;
}

std::optional<StridedCopy> CopyOfFill(Fill fill, DType dtype, const Piece& piece,
                                      const Shard& shard) {
  for (size_t dim = 0; dim < fill.from.size(); ++dim) fill.from[dim] -= piece.origin[dim];
  return CopyOfBox(fill.extent, DTypeBits(dtype), {piece.shape, fill.from}, {shard.shape, fill.to});
}

}  // namespace weightlift
