#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <set>

#include "absl/time/time.h"
#include "monitor/exposition.h"
#include "monitor/monitor.h"

namespace weightlift {

// A worker's metrics, from its messages and the process's totals. Thread-safe.
class WorkerMetrics {
 public:
  void Observe(const internal::WorkerMessage& message, absl::Time now);
  void ObserveConnection(bool registered);

  // Adds nothing before the worker's first state.
  void AddTo(Exposition& out, absl::Time now) const;

 private:
  // The total of bytes taken in, at one time.
  struct Reading {
    absl::Time time;
    uint64_t bytes = 0;
  };

  double Rate(absl::Time now) const;

  mutable std::mutex mutex_;
  // The readings in the rate's window, and the one before.
  std::deque<Reading> readings_;
  DeviceUses devices_;
  uint64_t programs_ = 0;
  bool registered_ = false;
  uint64_t registrations_ = 0;
  // The loads that are in `seconds_` and that it still has a task of, since answers are repeated.
  std::set<uint64_t> timed_;
  prometheus::Histogram seconds_{LoadSecondsBuckets()};
};

}  // namespace weightlift
