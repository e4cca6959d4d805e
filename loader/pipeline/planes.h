#pragma once

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "loader/device/device.h"
#include "loader/plan/strided_copy.h"

namespace weightlift {

// Gives `sink` the fewest planes (2D copies) that do `copy`. Its first byte is at `from` and goes
// to `to`. Stops at the first error.
absl::Status ForEachPlaneOf(StridedCopy copy, const std::byte* from, Address to,
                            absl::FunctionRef<absl::Status(const Plane&)> sink);

}  // namespace weightlift
