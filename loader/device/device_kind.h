// What planning needs to know of a device, without having one.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/units.h"

namespace weightlift {

enum class DeviceKind : uint8_t { kCpu, kCuda };

constexpr std::string_view DeviceKindName(DeviceKind kind) {
  return kind == DeviceKind::kCuda ? "cuda" : "cpu";
}

// Every shard on a GPU starts at a multiple of this.
inline constexpr uint64_t kCudaAlignment = 256;

// What each copy queue that casts takes of its GPU's memory.
inline constexpr uint64_t kCastScratchBytes = 2 * kMiB;

// A buffer's size is a multiple of this.
constexpr uint64_t BufferGranularity(DeviceKind kind) {
  return kind == DeviceKind::kCuda ? 2 * kMiB : kPageBytes;
}

}  // namespace weightlift
