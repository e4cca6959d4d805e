// Layouts that a caller gives box by box.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "loader/layout/sharding.h"
#include "weightlift/internal/boxes.pb.h"

namespace weightlift {

// The boxes of all of these devices, in order. Tensors are of one kind in the result if they are so
// on every device.
internal::Boxes JoinBoxes(const Manifest& manifest, std::span<const internal::Boxes> parts);

// INVALID_ARGUMENT, naming the tensor, if a box does not lie within it or cannot be cast from it.
absl::StatusOr<Sharding> ApplyBoxes(const Manifest& manifest, const internal::Boxes& boxes,
                                    uint64_t devices);

}  // namespace weightlift
