// Sets of an exchange's blocks.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "loader/plan/exchange_plan.h"
#include "weightlift/internal/exchange.pb.h"

namespace weightlift {

// A set of block numbers, as sorted ranges that are not empty.
class BlockRuns {
 public:
  BlockRuns() = default;
  explicit BlockRuns(const std::vector<Range>& runs);
  // Leaves out what is not in rising order, and all from `limit` on.
  static BlockRuns FromWire(const internal::Blocks& wire, uint64_t limit);
  void ToWire(internal::Blocks& wire) const;

  // Both add only the blocks that lie after limit().
  void Append(Range run);
  void Append(const BlockRuns& other);

  bool empty() const { return runs_.empty(); }
  // The first block, and the one after the last. The set must not be empty.
  uint64_t first() const { return runs_.front().begin; }
  uint64_t limit() const { return runs_.back().end; }
  uint64_t CountFrom(uint64_t block) const;
  uint64_t count() const { return CountFrom(0); }

  BlockRuns From(uint64_t block) const { return Within({block, UINT64_MAX}); }
  BlockRuns Before(uint64_t block) const { return Within({0, block}); }
  BlockRuns Last(uint64_t count) const;
  std::map<uint32_t, BlockRuns> ByFile(const ExchangePlan& plan) const;

 private:
  BlockRuns Within(Range bounds) const;

  std::vector<Range> runs_;
};

}  // namespace weightlift
