#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "base/fallbacks.h"
#include "loader/device/cuda_context.h"
#include "loader/device/device.h"

namespace weightlift {

// Device::Allocate for a GPU: one address reservation, with each buffer mapped after the last.
// `context` outlives the region. `peers` are the other GPUs that can reach this one's memory.
absl::StatusOr<std::unique_ptr<Region>> NewCudaRegion(CudaContext& context,
                                                      std::span<const CUdevice> peers,
                                                      std::span<const uint64_t> buffer_bytes,
                                                      Sharing sharing, Fallbacks& fallbacks);

// At least `bytes` of GPU memory for the back end's own use. The caller waits for the work that
// uses them.
absl::StatusOr<std::unique_ptr<Region>> NewCudaScratch(CudaContext& context, uint64_t bytes);

// Device::Import for a GPU. `context` and `peers` are as in NewCudaRegion.
absl::StatusOr<std::unique_ptr<Region>> ImportCudaRegion(CudaContext& context,
                                                         std::span<const CUdevice> peers,
                                                         std::span<const uint64_t> buffer_bytes,
                                                         Access access, NextDescriptor next);

}  // namespace weightlift
