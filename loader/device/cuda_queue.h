#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "loader/device/cuda_cast.h"
#include "loader/device/cuda_context.h"
#include "loader/device/device.h"

namespace weightlift {

// A CopyQueue on a CUDA stream of its own, which neither waits for the default stream nor holds it
// up. `max_pitch` is the largest that the GPU's 2-D copies take. `context` and `kernel` outlive the
// queue.
absl::StatusOr<std::unique_ptr<CopyQueue>> NewCudaQueue(CudaContext& context,
                                                        CudaCastKernel& kernel, uint64_t max_pitch);

}  // namespace weightlift
