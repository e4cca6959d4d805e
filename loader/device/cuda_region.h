#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "loader/base/fallbacks.h"
#include "loader/device/cuda_context.h"
#include "loader/device/device.h"

namespace weightlift {

// Device::Allocate for a GPU: one address reservation, with each buffer mapped after the last.
// `context` outlives the region.
absl::StatusOr<std::unique_ptr<Region>> NewCudaRegion(CudaContext& context,
                                                      std::span<const uint64_t> buffer_bytes,
                                                      Sharing sharing, Fallbacks& fallbacks);

// Device::Import, likewise.
absl::StatusOr<std::unique_ptr<Region>> ImportCudaRegion(CudaContext& context,
                                                         std::span<const uint64_t> buffer_bytes,
                                                         Access access, NextDescriptor next);

}  // namespace weightlift
