// Host memory that processes share: one memfd a buffer, mapped side by side. Sizes are positive
// multiples of the page size, and `bytes` is their sum.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "loader/base/fallbacks.h"
#include "loader/device/device.h"

namespace weightlift {

// Resident, and in huge pages where the system grants them. `name` starts the errors of Export.
absl::StatusOr<std::unique_ptr<Region>> NewSharedHostRegion(std::string name,
                                                            std::span<const uint64_t> buffer_bytes,
                                                            uint64_t bytes, Fallbacks& fallbacks);

// Maps the memfds that `next` gives over `addresses`, touching no page.
absl::Status MapSharedBuffers(std::span<std::byte> addresses,
                              std::span<const uint64_t> buffer_bytes, Access access,
                              NextDescriptor next);

}  // namespace weightlift
