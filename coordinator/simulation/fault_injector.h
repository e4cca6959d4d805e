#pragma once

#include "coordinator/simulation/cluster.h"

namespace weightlift {

// The source of every fault in RunChaos, drawn from the cluster's seed.
class FaultInjector {
 public:
  // Picks the network's faults and each worker's files. The cluster outlives this.
  explicit FaultInjector(SimulatedCluster& cluster);

  // Call it once a tick. `committing` is the best time to restart the coordinator.
  void Disturb(bool committing);
  // Ends every fault but those of the files.
  void Heal();

 private:
  void Note(const char* event) { ++cluster_.world.counts[event]; }

  SimulatedCluster& cluster_;
  // Loads seldom live long enough for an exchange's time-outs unless the worst faults are rare.
  double harshness_;
};

}  // namespace weightlift
