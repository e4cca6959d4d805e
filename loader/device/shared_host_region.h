// Host memory that processes share: one memfd a buffer, mapped side by side. Sizes are positive
// multiples of the page size, and `bytes` is their sum.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "loader/device/device.h"

namespace weightlift {

// Allocates a shareable region, in huge pages where the system grants them. `name` starts the
// region's errors.
absl::StatusOr<std::unique_ptr<Region>> NewSharedHostRegion(std::string name,
                                                            std::span<const uint64_t> buffer_bytes,
                                                            uint64_t bytes);

// Maps the memfds that `next` gives over `addresses`, touching no page.
absl::Status MapSharedBuffers(std::span<std::byte> addresses,
                              std::span<const uint64_t> buffer_bytes, Access access,
                              NextDescriptor next);

}  // namespace weightlift
