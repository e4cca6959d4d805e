#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "monitor/exposition.h"
#include "monitor/monitor.h"

namespace weightlift {

// A coordinator's metrics. Thread-safe.
class CoordinatorMetrics {
 public:
  void Observe(FleetSnapshot snapshot);
  void Observe(const EndedLoad& load);

  // Adds nothing before the first snapshot.
  void AddTo(Exposition& out) const;

 private:
  void AddLoads(Exposition& out) const;

  mutable std::mutex mutex_;
  // Shared, so that a large fleet is written out without the lock.
  std::shared_ptr<const FleetSnapshot> snapshot_;
  std::map<std::string, uint64_t> by_outcome_ = {{"succeeded", 0}, {"failed", 0}, {"cancelled", 0}};
  std::map<std::string, uint64_t> by_limit_ = {
      {"storage", 0}, {"network", 0}, {"cpu", 0}, {"device_copy", 0}};
  prometheus::Histogram seconds_{LoadSecondsBuckets()};
  BytesBySource bytes_;
  double last_rate_ = 0;
  uint64_t reassigned_blocks_ = 0;
  uint64_t replaced_workers_ = 0;
  uint64_t corrupt_messages_ = 0;
};

}  // namespace weightlift
