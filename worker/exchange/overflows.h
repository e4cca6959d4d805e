#pragma once

#include <cstdint>
#include <mutex>
#include <set>

#include "loader/plan/plan.h"
#include "weightlift/v1/report.pb.h"

namespace weightlift {

// A few of the targets in which a cast made a finite value infinite. Thread-safe.
class Overflows {
 public:
  // Records an overflow. An error unless `plan` accepts it.
  absl::Status Add(const Plan& plan, uint32_t target) {
    const std::scoped_lock lock(mutex_);
    if (targets_.size() < kMost) targets_.insert(target);
    return plan.AcceptOverflow(target);
  }

  void Report(const Plan& plan, v1::HostReport& report) const {
    const std::scoped_lock lock(mutex_);
    for (const uint32_t target : targets_)
      report.add_overflowed_tensors(plan.TensorOf(target).name);
  }

 private:
  static constexpr size_t kMost = 5;

  mutable std::mutex mutex_;
  std::set<uint32_t> targets_;
};

}  // namespace weightlift
