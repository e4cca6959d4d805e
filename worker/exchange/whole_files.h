#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "loader/plan/exchange_plan.h"
#include "worker/exchange/read_schedule.h"

namespace weightlift {

// Follows which files a sender reads from front to back, so that they can be hashed on the way.
// Thread-safe.
class WholeFiles {
 public:
  // A block's place in such a read.
  enum class Turn : uint8_t { kNone, kFirst, kNext };

  // For each block, in the order in which they are started.
  Turn Start(const ExchangePlan& plan, const ReadTask& read_task) {
    const uint32_t file = plan.FileOf(read_task.block);
    const std::scoped_lock lock(mutex_);
    const auto [next, is_new] = next_blocks_.try_emplace(file);
    const bool fits = is_new ? plan.RangeOf(read_task.block).begin <=
                                       plan.plan().manifest().files()[file].header_bytes &&
                                   read_task.run_end >= plan.BlocksOf(file).end
                             : next->second == read_task.block;
    if (!fits || read_task.only_for.has_value()) return Turn::kNone;
    next->second = read_task.block + 1;
    return is_new ? Turn::kFirst : Turn::kNext;
  }

  // A block that had its turn is not read after all.
  void Break(uint32_t file) {
    const std::scoped_lock lock(mutex_);
    broken_.insert(file);
  }
  bool IsBroken(uint32_t file) const {
    const std::scoped_lock lock(mutex_);
    return broken_.contains(file);
  }

 private:
  mutable std::mutex mutex_;
  std::map<uint32_t, std::optional<uint64_t>> next_blocks_;  // By file.
  std::set<uint32_t> broken_;
};

}  // namespace weightlift
