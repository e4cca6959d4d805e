#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "loader/plan/host_plan.h"
#include "loader/plan/placement.h"
#include "loader/plan/wanted_ranges.h"

namespace weightlift {

// One read of a file range, and the copies that take its bytes to the devices.
struct Block {
  uint32_t file = 0;
  // Fits a staging slot even when rounded outwards to whole pages.
  Range range;
  // Copies from offsets in the file to offsets in the devices' buffers.
  std::vector<Put> puts;
};

// The blocks that a host reads, in one forward pass over the files. Blocks are made on demand, so a
// checkpoint of any size takes the same memory. They add up to HostPlan::storage_bytes, and share
// no page unless Plan::straddles.
class BlockStream {
 public:
  // `host` and `placement` outlive the stream.
  BlockStream(const HostPlan& host, const Placement& placement)
      : host_(host), placement_(placement) {}

  // Nothing at the end of the pass, or at the limit.
  std::optional<Block> Next();

  // For a plan that reads tensor by tensor: holds back all but the first `targets`, until raised.
  void LimitTo(uint32_t targets) { limit_ = targets; }

 private:
  // Makes `pending_` non-empty, or returns false at the end of the pass.
  bool Refill();
  // Moves the front of `pending_`, up to `end`, into the block.
  void Take(uint64_t end, Block& block);

  const HostPlan& host_;
  const Placement& placement_;

  uint32_t limit_ = UINT32_MAX;
  size_t next_source_ = 0;
  const Plan::Source* source_ = nullptr;
  WantedRanges ranges_;  // What is left to read of `source_`.
  std::optional<uint32_t> file_;
  Range pending_;  // Bytes of `file_` that are wanted and in no block yet.
  // For each device, its latest put in the block being made.
  std::vector<std::optional<size_t>> latest_put_;
};

}  // namespace weightlift
