// Which bytes of a piece a host reads.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/units.h"
#include "loader/plan/strided_copy.h"

namespace weightlift {

// Reads run across gaps up to this size, which cost about as much as starting another read. It is
// more than two pages, so ranges that direct I/O rounds outwards never overlap.
inline constexpr uint64_t kMaxGap = 64 * kKiB;
// The same for an object store, where a request takes as long to start as this does to arrive.
inline constexpr uint64_t kMaxRemoteGap = kMiB;

// A copy to one of a host's devices.
struct Put {
  uint32_t device = 0;
  StridedCopy copy;
  // The tensor that it belongs to. Set for a cast in a Block, to name the tensor if it overflows.
  uint32_t target = 0;
  // In a HostPlan: which of the device's views of the tensor takes it.
  uint32_t view = 0;
};

// An iterator over the union of the source ranges of some puts, with small gaps filled.
class WantedRanges {
 public:
  WantedRanges() = default;
  WantedRanges(std::span<const Put> puts, uint64_t max_gap);

  // Ranges come in rising order, more than `max_gap` apart. Empty after the last.
  Range Next();

 private:
  std::vector<StridedCopy> sources_;
  uint64_t max_gap_ = 0;
  uint64_t position_ = 0;
};

}  // namespace weightlift
