#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/device/device.h"

namespace weightlift {

// The GPUs that this process sees, by ordinal; at least one. Creates no context. NOT_FOUND if there
// is no driver or no GPU.
absl::StatusOr<std::vector<DeviceInfo>> ListCudaDevices();

// The GPU of the calling thread's current context, if it has one.
absl::StatusOr<std::optional<DeviceInfo>> CurrentCudaDevice();

// Opens the GPU with the UUID in `info`.
absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(const DeviceInfo& info);

}  // namespace weightlift
