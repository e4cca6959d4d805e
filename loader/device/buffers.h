#pragma once

#include <cstdint>
#include <span>

#include "absl/log/check.h"
#include "absl/status/statusor.h"
#include "loader/device/device.h"

namespace weightlift {

// Checks the preconditions of Device::Allocate and adds up the sizes. The sum leaves room to round.
inline absl::StatusOr<uint64_t> RegionBytes(const DeviceInfo& device,
                                            std::span<const uint64_t> buffer_bytes) {
  constexpr uint64_t kMaxBytes = uint64_t{1} << 62U;
  CHECK(!buffer_bytes.empty());
  uint64_t total = 0;
  for (const uint64_t bytes : buffer_bytes) {
    CHECK(bytes > 0 && bytes % BufferGranularity(device.kind) == 0) << bytes;
    if (bytes > kMaxBytes - total) {
      return absl::ResourceExhaustedError(device.name + ": the buffers exceed any address space");
    }
    total += bytes;
  }
  return total;
}

// The error of Export for a private or imported region.
inline absl::Status NotShareable() {
  return absl::FailedPreconditionError("the memory was not allocated to be shared");
}

}  // namespace weightlift
