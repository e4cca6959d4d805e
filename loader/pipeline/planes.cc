#include "loader/pipeline/planes.h"

#include <algorithm>

#include "base/status.h"

namespace weightlift {

absl::Status ForEachPlaneOf(StridedCopy copy, const std::byte* from, Address to,
                            absl::FunctionRef<absl::Status(const Plane&)> sink) {
  if (copy.strides.size() <= 1) {
    const Stride rows = copy.contiguous() ? Stride() : copy.strides.front();
    return sink({.from = from,
                 .from_pitch = rows.from,
                 .to = to,
                 .to_pitch = rows.to,
                 .row_bytes = copy.run_bytes,
                 .rows = rows.count,
                 .cast = copy.cast});
  }
  // Looping over the shorter strides leaves the longest for the device, in the fewest calls.
  const auto* shortest = std::ranges::min_element(copy.strides, {}, &Stride::count);
  const Stride loop = *shortest;
  copy.strides.erase(shortest);
  for (uint64_t i = 0; i < loop.count; ++i) {
    WL_RETURN_IF_ERROR(ForEachPlaneOf(copy, from + i * loop.from, to + i * loop.to, sink));
  }
  return absl::OkStatus();
}

}  // namespace weightlift
