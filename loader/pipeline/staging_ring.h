// The host memory that blocks pass through on their way to a device.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fallbacks.h"
#include "loader/device/host_memory.h"

namespace weightlift {

// A staging buffer of equal, page-aligned slots. Nothing is touched or pinned up front: a slot
// takes its pages with its first read, on the node of the thread that reads, and is pinned while
// other slots are being read. Each slot is for one thread at a time.
class StagingRing {
 public:
  // The layout of a ring. An idle ring is reused only for the same one.
  struct Shape {
    DeviceKind kind = DeviceKind::kCpu;
    uint64_t slot_bytes = 0;
    // For each slot, the NUMA node of the thread that will use it, if that is bound to one.
    std::vector<std::optional<int>> nodes;

    bool operator==(const Shape&) const = default;
  };

  // How long a pinned ring waits for the next load.
  static constexpr std::chrono::seconds kIdleTime{5};

  // The deleter of a Lease. When the lease ends, no copy may be in flight. A pinned ring then
  // becomes the process's one idle ring, unless memory is short. Any other is freed.
  struct GiveBack {
    void operator()(StagingRing* ring) const;
  };
  using Lease = std::unique_ptr<StagingRing, GiveBack>;

  // The idle ring if that has this shape, and else a new one. There is at least one slot.
  static absl::StatusOr<Lease> Take(Shape shape, Fallbacks& fallbacks);

  // Frees the idle ring now, if there is one.
  static void FreeIdle();

  std::byte* slot(size_t index) const { return &memory_.span()[index * shape_.slot_bytes]; }

  // Whether PinSlot should come before the next copy from this slot.
  bool NeedsPin(size_t index) const;
  // Page-locks a slot. If the driver refuses, that goes to `fallbacks` and no slot needs a pin.
  void PinSlot(size_t index, Device& device, Fallbacks& fallbacks);

 private:
  StagingRing(Shape shape, HostMemory memory);

  bool IsWorthKeeping() const;

  const Shape shape_;
  const HostMemory memory_;
  std::vector<std::unique_ptr<Pin>> pins_;  // By slot. After the memory, so that they go first.
  std::atomic<bool> refused_ = false;
};

}  // namespace weightlift
