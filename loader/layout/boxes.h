#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "loader/layout/sharding.h"
#include "weightlift/internal/boxes.pb.h"

namespace weightlift {

// Lowers an explicit box for each device to a sharding. INVALID_ARGUMENT, naming the tensor, if the
// checkpoint lacks one or has another type or shape, or a box does not lie within it.
absl::StatusOr<Sharding> ApplyBoxes(const Manifest& manifest, const internal::Boxes& boxes,
                                    uint64_t devices);

}  // namespace weightlift
