// The value of --devices, and the devices that it names.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/device/device.h"

namespace weightlift {

// A parsed value of --devices.
struct DeviceSpec {
  DeviceKind kind = DeviceKind::kCpu;
  // How many devices each worker takes. 0 for plain "cuda": its share of all that are visible.
  int count = 0;
  // The ordinals of "cuda:0,2"; `count` is then 0 too, and they stand in for all that are visible.
  std::vector<int> ordinals;
};

// Reads "cuda", "cuda:0,2", "8xcuda", "cpu" or "4xcpu".
absl::StatusOr<DeviceSpec> ParseDeviceSpec(std::string_view text);

// "cuda" where there is a GPU, "cpu" where there is no driver or no GPU. An error where a driver is
// there but broken, since falling back to host memory would hide that.
absl::StatusOr<DeviceSpec> DefaultDeviceSpec();

// The devices that `spec` lets this worker choose from, without creating a context on any. For
// host memory, exactly the worker's own.
absl::StatusOr<std::vector<DeviceInfo>> ListDevices(const DeviceSpec& spec);

// The devices that one worker of a job can see, and how many of them it asks for.
struct DeviceOffer {
  // As in DeviceSpec.
  int count = 0;
  // From ListDevices.
  std::vector<DeviceInfo> devices;
};

// Gives each worker its devices, as indexes into its offer. No GPU, by UUID, goes to two workers:
// those who see the same ones divide them evenly, in order. A refusal says how to launch instead
// if that cannot be done. Pure, so every worker arrives at the same result.
absl::StatusOr<std::vector<std::vector<int>>> DivideDevices(const std::vector<DeviceOffer>& offers);

// `info` is from ListDevices.
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceInfo& info);

// `share` is from DivideDevices.
std::vector<DeviceInfo> Pick(const std::vector<DeviceInfo>& devices, const std::vector<int>& share);

}  // namespace weightlift
