#pragma once

#include <cstdint>
#include <map>

#include "absl/time/time.h"
#include "coordinator/coordinator.h"
#include "monitor/monitor.h"

namespace weightlift {

// Tells a monitor how a coordinator stands, and how each of its loads ended. Not thread-safe.
class MetricsSampler {
 public:
  // Both outlive it.
  MetricsSampler(const Coordinator& coordinator, Monitor& monitor)
      : coordinator_(coordinator), monitor_(monitor) {}

  // Call it after each Coordinator::Advance. The census is taken a few times a second, and at once
  // when a load has ended.
  void Update(absl::Time now);

 private:
  // Returns whether any has.
  bool CountEndedLoads();

  const Coordinator& coordinator_;
  Monitor& monitor_;
  // By id, and null once counted. The registry may forget a load in the step that ends it.
  std::map<uint64_t, Coordinator::Ticket> loads_;
  absl::Time due_ = absl::InfinitePast();
};

}  // namespace weightlift
