// Orphans: load tasks and peer transfers that workers list and no load accounts for.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>

#include "absl/time/time.h"
#include "coordinator/load/registry.h"
#include "coordinator/membership/fleet.h"

namespace weightlift {

// The garbage collector of orphans. It recovers the unknown loads, and drops the rest.
class Orphans {
 public:
  // All arguments outlive this.
  Orphans(Registry& registry, Fleet& fleet, const Timeouts& timeouts)
      : registry_(registry), fleet_(fleet), timeouts_(timeouts) {}

  // Asks for the records of loads that are unknown or doubtful. Call it before the loads advance.
  void AskAboutLoadTasks(absl::Time now);

  // Drops the load tasks of workers that have lost their ranks, and peer transfers of no more use.
  void Drop(absl::Time now);

 private:
  void SendDrop(const std::string& worker, uint64_t load, bool for_peer_transfer, absl::Time now);

  Registry& registry_;
  Fleet& fleet_;
  const Timeouts& timeouts_;
  // When each command was last sent: `describe` by load and whether the task was committed; `drop`
  // by worker, load and whether it is for a peer transfer.
  std::map<std::pair<uint64_t, bool>, absl::Time> asked_;
  std::map<std::tuple<std::string, uint64_t, bool>, absl::Time> dropped_;
};

}  // namespace weightlift
