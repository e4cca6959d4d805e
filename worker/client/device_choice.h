// The value of AttachOptions::device, and the device that it names.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/device/device.h"

namespace weightlift {

// A parsed AttachOptions::device. What is unset is left to the defaults.
struct DeviceChoice {
  std::optional<DeviceKind> kind;
  std::optional<uint32_t> number;
  std::string uuid;
};

absl::StatusOr<DeviceChoice> ParseDeviceChoice(std::string_view text);

// The GPU of this process that `choice` means. NOT_FOUND if it is not among the worker's.
absl::StatusOr<DeviceInfo> ChooseGpu(const DeviceChoice& choice,
                                     const std::vector<std::string>& worker_uuids);

}  // namespace weightlift
