// Where a block's bytes arrive in memory, and the copies that take them on from there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "loader/device/device.h"
#include "loader/plan/block_stream.h"
#include "loader/storage/storage.h"

namespace weightlift {

// Whether `copy` is a plain memcpy. Any other copy needs its source contiguous in the slot.
inline bool IsPlain(const StridedCopy& copy) { return copy.contiguous() && copy.cast.none(); }

// The destination buffers of one block's read, as for preadv. Long runs that are bound for host
// memory are read straight into their final place. All else goes through the staging slot.
class ScatterList {
 public:
  ScatterList() = default;

  // `regions` holds the address of each local device's region, and outlives this. `slot` is
  // page-aligned.
  ScatterList(Block block, Route route, std::byte* slot, DeviceKind kind,
              std::span<const Address> regions);

  const Block& block() const { return block_; }
  Route route() const { return route_; }

  // The read to make: its file range and its buffers.
  Range window() const { return window_; }
  Scatter scatter() const { return scatter_; }

  uint64_t in_place_bytes() const { return in_place_bytes_; }

  // The copies that remain once the read is done. Stops at the first error.
  using PlaneSink = absl::FunctionRef<absl::Status(uint32_t device, const Plane& plane)>;
  absl::Status ForEachPlane(PlaneSink sink) const;

 private:
  // A file range that can be read straight into its final place, `memory`.
  struct Spot {
    Range range;
    std::byte* memory;
  };

  std::vector<Spot> FindFinalSpots() const;
  void Append(Range range, std::byte* memory);
  std::byte* InSlot(uint64_t offset) const;
  absl::Status CopyRun(const Put& put, PlaneSink sink) const;
  absl::Status CopyFromSlot(const Put& put, PlaneSink sink) const;

  Block block_;
  Route route_ = Route::kCached;
  std::byte* slot_ = nullptr;
  DeviceKind kind_ = DeviceKind::kCpu;
  std::span<const Address> regions_;
  Range window_;
  std::vector<std::span<std::byte>> scatter_;
  std::vector<uint64_t> ends_;  // The file offset at which each span of `scatter_` ends.
  uint64_t in_place_bytes_ = 0;
};

}  // namespace weightlift
