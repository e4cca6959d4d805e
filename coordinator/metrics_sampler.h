#pragma once

#include <cstdint>
#include <map>

#include "absl/time/time.h"
#include "coordinator/coordinator.h"
#include "monitor/monitor.h"

namespace weightlift {

// The feed of a coordinator's metrics: it gives a monitor snapshots of the fleet, and each load's
// outcome. Not thread-safe.
class MetricsSampler {
 public:
  // Both arguments outlive it.
  MetricsSampler(const Coordinator& coordinator, Monitor& monitor)
      : coordinator_(coordinator), monitor_(monitor) {}

  // Call it after each Coordinator::Advance. A snapshot is taken a few times a second, and at once
  // when a load has ended.
  void Update(absl::Time now);

 private:
  // Returns whether any load has ended since the last call.
  bool CountEndedLoads();

  const Coordinator& coordinator_;
  Monitor& monitor_;
  // The loads by id, each null once counted. The registry may forget a load in the step that ends
  // it.
  std::map<uint64_t, Coordinator::Ticket> loads_;
  absl::Time due_ = absl::InfinitePast();
};

}  // namespace weightlift
