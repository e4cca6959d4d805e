// From the boxes of a shard to copies of bytes.
#pragma once

#include <optional>

#include "loader/checkpoint/manifest.h"
#include "loader/layout/shard_spec.h"
#include "loader/plan/strided_copy.h"

namespace weightlift {

// The part of `fill` that lies in a box of the tensor, if any.
std::optional<Fill> PartIn(const Dims& origin, const Dims& extent, Fill fill);

// The copy that does `fill`. Its offsets count from the start of `piece`, which holds all of `fill`
// as `stored`, and from the start of the shard. Nothing if a run would start or end inside a byte.
std::optional<StridedCopy> CopyOfFill(Fill fill, DType stored, const Piece& piece, Cast cast,
                                      const Dims& shard_shape);

}  // namespace weightlift
