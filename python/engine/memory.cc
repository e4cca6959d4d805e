#include "python/engine/memory.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/device/device_spec.h"

namespace weightlift {

absl::StatusOr<DeviceName> DeviceName::Parse(std::string_view text) {
  for (const DeviceKind kind : {DeviceKind::kCpu, DeviceKind::kCuda}) {
    std::string_view rest = text;
    int number = 0;
    if (absl::ConsumePrefix(&rest, DeviceKindName(kind)) && absl::ConsumePrefix(&rest, ":") &&
        absl::SimpleAtoi(rest, &number) && number >= 0) {
      return DeviceName{.kind = kind, .number = number};
    }
  }
  return absl::InvalidArgumentError(
      absl::StrCat("cannot use device ", Quote(text), ": write cpu:N or cuda:N"));
}

std::string DeviceName::ToString() const { return absl::StrCat(DeviceKindName(kind), ":", number); }

std::shared_ptr<const void> KeptFromChildren(std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  return std::shared_ptr<const Owner>(new Owner(std::move(owner)),
                                      [maker = getpid()](const Owner* kept) {
                                        if (getpid() == maker) delete kept;
                                      });
}

absl::StatusOr<Devices> OpenNamedDevices(std::span<const std::string> names) {
  if (names.empty()) return absl::InvalidArgumentError("no device is given");
  std::vector<DeviceInfo> devices;
  for (const std::string& text : names) {
    WL_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(text));
    if (!devices.empty() && name.kind != devices.front().kind) {
      return absl::InvalidArgumentError("the devices must be all GPUs, or all host memory");
    }
    if (name.kind == DeviceKind::kCpu) {
      devices.push_back({.name = name.ToString()});
      continue;
    }
    const auto found = ListDevices({.kind = DeviceKind::kCuda, .ordinals = {name.number}});
    // NOT_FOUND would pass for a missing file.
    if (!found.ok()) return absl::FailedPreconditionError(found.status().message());
    devices.push_back(found->front());
  }
  return OpenDevices(devices);
}

HeldBytes HoldRegion(std::shared_ptr<Device> device, std::unique_ptr<Region> region,
                     uint64_t size) {
  struct Owner {
    std::shared_ptr<Device> device;
    std::unique_ptr<Region> region;
  };
  HeldBytes held{.device = DeviceName::Parse(device->info().name).value(),
                 .address = region == nullptr ? 0 : region->address(),
                 .size = size};
  held.owner = std::make_shared<Owner>(std::move(device), std::move(region));
  if (held.device.kind == DeviceKind::kCuda) held.owner = KeptFromChildren(std::move(held.owner));
  return held;
}

absl::StatusOr<HeldBytes> AllocateHeld(const std::shared_ptr<Device>& device, uint64_t size,
                                       Fallbacks& fallbacks) {
  if (size == 0) return HoldRegion(device, nullptr, 0);
  const uint64_t rounded = RoundUp(size, BufferGranularity(device->info().kind));
  WL_ASSIGN_OR_RETURN(auto region,
                      device->Allocate(std::array{rounded}, Sharing::kPrivate, fallbacks));
  return HoldRegion(device, std::move(region), rounded);
}

HeldBytes PartOf(const HeldBytes& whole, uint64_t offset, uint64_t size) {
  if (size == 0) return {.device = whole.device};
  return {.owner = whole.owner,
          .device = whole.device,
          .address = whole.address + offset,
          .size = size,
          .read_only = whole.read_only};
}

absl::Status CheckRoom(const Devices& devices, uint64_t bytes) {
  std::map<std::string, std::pair<MemoryPool, uint64_t>> needs;
  for (const std::shared_ptr<Device>& device : devices) {
    WL_ASSIGN_OR_RETURN(const std::vector<MemoryPool> pools, device->Pools());
    for (const MemoryPool& pool : pools) {
      uint64_t& need = needs.try_emplace(pool.key, pool, 0).first->second.second;
      need += std::min(bytes, UINT64_MAX - need);
    }
  }
  for (const auto& [key, entry] : needs) {
    const auto& [pool, need] = entry;
    if (need <= pool.free_bytes) continue;
    return absl::ResourceExhaustedError(
        absl::StrCat("the load does not fit in ", Printable(pool.description), ": it needs ",
                     FormatBytes(need), " and ", FormatBytes(pool.free_bytes),
                     " is free, a shortfall of ", FormatBytes(need - pool.free_bytes)));
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> FreeBytesOn(Device& device) {
  WL_ASSIGN_OR_RETURN(const std::vector<MemoryPool> pools, device.Pools());
  uint64_t least = UINT64_MAX;
  for (const MemoryPool& pool : pools) least = std::min(least, pool.free_bytes);
  return least;
}

absl::StatusOr<std::vector<HeldBytes>> AllocateParts(const std::string& device_name,
                                                     std::span<const uint64_t> sizes,
                                                     uint64_t alignment) {
  constexpr uint64_t kMaxBytes = uint64_t{1} << 62U;
  if (!std::has_single_bit(alignment) || alignment > kPageBytes) {
    return absl::InvalidArgumentError("the alignment must be a power of two, up to 4096");
  }
  WL_ASSIGN_OR_RETURN(const Devices found, OpenNamedDevices({&device_name, 1}));
  const std::shared_ptr<Device>& device = found.front();
  if (device->info().kind == DeviceKind::kCuda) alignment = std::max(alignment, kCudaAlignment);
  uint64_t total = 0;
  for (const uint64_t size : sizes) {
    if (size > kMaxBytes - total) {
      return absl::ResourceExhaustedError("the sizes exceed any address space");
    }
    total += RoundUp(size, alignment);
  }
  Fallbacks fallbacks;
  WL_ASSIGN_OR_RETURN(const HeldBytes whole, AllocateHeld(device, total, fallbacks));
  std::vector<HeldBytes> parts;
  parts.reserve(sizes.size());
  for (uint64_t offset = 0; const uint64_t size : sizes) {
    parts.push_back(PartOf(whole, offset, size));
    offset += RoundUp(size, alignment);
  }
  return parts;
}

}  // namespace weightlift
