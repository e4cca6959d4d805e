#include "loader/plan/fills.h"
#include "loader/layout/casting.h"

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

std::optional<StridedCopy> CopyOfFill(Fill fill, DType stored, const Piece& piece, Cast cast,
                                      const Dims& shard_shape) {
  for (size_t dim = 0; dim < fill.from.size(); ++dim) fill.from[dim] -= piece.origin[dim];
  const View* view = fill.view;
  if (view != nullptr) cast = CastBetween(stored, view->dtype);
  std::optional<StridedCopy> copy =
      CopyOfBox(fill.extent, DTypeBits(stored), {piece.shape, fill.from},
                view == nullptr ? BoxIn{shard_shape, fill.to}
                                : BoxIn{view->box.extent, fill.to, view->strides});
  if (!copy.has_value()) return copy;
  copy->cast = cast;
  copy->to = cast.ResultBytes(copy->to);
  for (Stride& stride : copy->strides) stride.to = cast.ResultBytes(stride.to);
  return copy;
}

}  // namespace weightlift
