// Device memory whose life is that of the tensors made from it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fallbacks.h"
#include "job/worker_runtime.h"
#include "loader/device/device.h"

namespace weightlift {

// "cpu:N" or "cuda:N".
struct DeviceName {
  DeviceKind kind = DeviceKind::kCpu;
  int number = 0;

  static absl::StatusOr<DeviceName> Parse(std::string_view text);
  std::string ToString() const;
};

// A stretch of a device's memory. Any thread may drop it, without the GIL.
struct HeldBytes {
  std::shared_ptr<const void> owner;
  DeviceName device;
  Address address = 0;
  uint64_t size = 0;
  bool read_only = false;
};

// The same, except that a forked child never destroys it. For what has threads or CUDA handles,
// which a child cannot use.
std::shared_ptr<const void> KeptFromChildren(std::shared_ptr<const void> owner);

// At least one, all of a kind. FAILED_PRECONDITION for a GPU that is not there.
absl::StatusOr<Devices> OpenNamedDevices(std::span<const std::string> names);

// All of `region`, which is of `device` and has `size` bytes. It may be null if that is 0.
HeldBytes HoldRegion(std::shared_ptr<Device> device, std::unique_ptr<Region> region, uint64_t size);

// A fresh region of at least `size` bytes.
absl::StatusOr<HeldBytes> AllocateHeld(const std::shared_ptr<Device>& device, uint64_t size,
                                       Fallbacks& fallbacks);

// `size` bytes of `whole`, from `offset` on. An empty part holds nothing.
HeldBytes PartOf(const HeldBytes& whole, uint64_t offset, uint64_t size);

// RESOURCE_EXHAUSTED, with the shortfall, unless each device can take `bytes`.
absl::Status CheckRoom(const Devices& devices, uint64_t bytes);

// How much more the device could be given now.
absl::StatusOr<uint64_t> FreeBytesOn(Device& device);

// Parts of one fresh region. Host memory is granted whether or not there is room: see CheckRoom.
absl::StatusOr<std::vector<HeldBytes>> AllocateParts(const std::string& device_name,
                                                     std::span<const uint64_t> sizes,
                                                     uint64_t alignment);

}  // namespace weightlift
