// What all participants in an exchange compute identically: its blocks, sources and staging.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "loader/plan/plan.h"
#include "loader/plan/source_map.h"
#include "loader/plan/strided_copy.h"

namespace weightlift {

// How a host divides its staging memory, in slots of a block each. The three kinds never wait for
// each other in a circle, since what has arrived needs nothing but its device.
struct ExchangeStaging {
  uint64_t block_bytes = 0;
  uint32_t read_slots = 0;
  // For packing chunks that are not a contiguous range of their block.
  uint32_t pack_slots = 0;
  uint32_t inbound_slots = 0;

  uint64_t bytes() const { return block_bytes * (read_slots + pack_slots + inbound_slots); }
};

// The division of a load into numbered blocks. Every file is cut into blocks of one size, and the
// numbers run through all files. The unit that is read, sent and accepted once is the part of one
// block that has one source id.
class ExchangePlan {
 public:
  // `plan` outlives this.
  explicit ExchangePlan(const Plan& plan, const std::optional<Resident>& resident = std::nullopt);

  const Plan& plan() const { return *plan_; }
  const SourceMap& source_map() const { return source_map_; }
  // The same on every host, and within the budget.
  const ExchangeStaging& staging() const { return staging_; }

  uint64_t blocks() const { return first_blocks_.back(); }
  Range BlocksOf(uint32_t file) const { return {first_blocks_[file], first_blocks_[file + 1]}; }
  Range BlocksOf(const Plan::Source& source) const;
  uint32_t FileOf(uint64_t block) const;
  // The block's range in its file. It may run past the file's end. If the plan straddles, it is a
  // page less than a slot, which leaves room for the rest of an element that starts within it.
  Range RangeOf(uint64_t block) const;
  // The stored pieces that have bytes in `block`.
  std::span<const Plan::Source> SourcesIn(uint64_t block) const;
  // The first block from `block` on that has bytes of a Plan::Source, or blocks().
  uint64_t NextWithSource(uint64_t block) const;

  // Ranges of global device numbers.
  Range AllDevices() const { return {0, DevicesOf(plan_->hosts().size() - 1).end}; }
  Range DevicesOf(uint32_t host) const {
    return {plan_->FirstDevice(host), plan_->FirstDevice(host) + plan_->hosts()[host].devices};
  }
  uint32_t HostOf(uint32_t global_device) const;

 private:
  // The plan's sources, less those that end before `block`.
  std::span<const Plan::Source> SourcesFrom(uint64_t block) const;
  uint64_t FirstBlockOf(const Plan::Source& source) const;

  const Plan* plan_;
  SourceMap source_map_;
  ExchangeStaging staging_;
  std::vector<uint64_t> first_blocks_;  // By file, and one more.
  uint64_t step_bytes_ = 0;
};

}  // namespace weightlift
