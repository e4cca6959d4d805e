// A caller's own memory, as something to read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "loader/checkpoint/dims.h"
#include "loader/device/device.h"

namespace weightlift {

// A strided array on a device. Its bytes are counted in row-major order, whatever its strides.
struct LiveView {
  // Null for host memory. It outlives the view.
  Device* device = nullptr;
  Address address = 0;
  uint64_t element_bytes = 1;
  Dims shape;
  // In elements.
  Dims strides;

  uint64_t bytes() const { return ElementCount(shape) * element_bytes; }

  // `into` ends within the view. Thread-safe.
  absl::Status Read(uint64_t offset, std::span<std::byte> into) const;

  // A hash of its start, middle and end, which for a small view is all of it.
  absl::StatusOr<uint64_t> Sample() const;
};

}  // namespace weightlift
