// The sizes of job that are accepted.
#pragma once

#include <cstdint>

namespace weightlift {

inline constexpr uint32_t kMaxHosts = 1 << 16;
inline constexpr uint64_t kMaxDevices = 1 << 20;

}  // namespace weightlift
