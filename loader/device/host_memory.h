#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fallbacks.h"
#include "loader/device/device.h"

namespace weightlift {

// An owned, private mapping of host memory, in huge pages, where the system grants them. Pages
// arrive on first touch.
class HostMemory {
 public:
  // `bytes` is positive. RESOURCE_EXHAUSTED if the address space is refused.
  static absl::StatusOr<HostMemory> Allocate(uint64_t bytes, Fallbacks& fallbacks);

  // Reserves only the addresses, aligned for huge pages and inaccessible. Whatever the caller maps
  // over them is unmapped with them.
  static absl::StatusOr<HostMemory> Reserve(uint64_t bytes);

  HostMemory(HostMemory&& other) noexcept;
  HostMemory& operator=(HostMemory&& other) noexcept;
  ~HostMemory();

  std::span<std::byte> span() const { return span_; }

 private:
  explicit HostMemory(std::span<std::byte> span) : span_(span) {}

  static absl::StatusOr<HostMemory> Map(uint64_t bytes, int protection);

  std::span<std::byte> span_;
};

// What bounds this process's host memory now: the machine, and each cgroup above it that has a
// limit. Page cache that can be reclaimed counts as free.
std::vector<MemoryPool> HostMemoryPools();

}  // namespace weightlift
