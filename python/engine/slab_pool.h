#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/device/host_memory.h"
#include "loader/plan/strided_copy.h"
#include "python/engine/memory.h"

namespace weightlift {

// Host memory for a stream's tensors. Neighbours share a slab, so that it can have huge pages. A
// slab whose tensors have all been dropped is used again, which saves the kernel's zeroing of fresh
// pages. A tensor that is kept pins only its own pages: at most two slabs keep those of dropped
// tensors. Thread-safe, and owned by shared_ptr.
class SlabPool : public std::enable_shared_from_this<SlabPool> {
 public:
  // It keeps up to `spare_bytes` of slabs that hold no tensor.
  explicit SlabPool(uint64_t spare_bytes) : spare_limit_(spare_bytes) {}

  // Memory for each of `parts`, which are rising ranges of one slab.
  absl::StatusOr<std::vector<HeldBytes>> Allocate(std::span<const Range> parts, DeviceName device,
                                                  Fallbacks& fallbacks);

  // Frees all that holds no tensor, and keeps no spare slab from now on.
  void Close();

 private:
  // A mapping, and what has been dropped of it.
  struct Slab {
    HostMemory memory;
    size_t tensors = 0;
    // Dropped, but not yet given back to the kernel.
    std::vector<Range> holes;
    // It has lost pages, and so is not used again.
    bool trimmed = false;
  };

  void Drop(const std::shared_ptr<Slab>& slab, Range part);
  static void Trim(Slab& slab);

  std::mutex mutex_;
  uint64_t spare_limit_;
  uint64_t spare_bytes_ = 0;
  std::deque<HostMemory> spare_;             // Oldest first.
  std::deque<std::shared_ptr<Slab>> holed_;  // Those with holes, oldest first.
};

}  // namespace weightlift
