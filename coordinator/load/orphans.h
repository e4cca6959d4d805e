// Parts and loans that workers list and no load accounts for.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>

#include "absl/time/time.h"
#include "coordinator/load/registry.h"
#include "coordinator/membership/fleet.h"

namespace weightlift {

class Orphans {
 public:
  // All outlive this.
  Orphans(Registry& registry, Fleet& fleet, const Timeouts& timeouts)
      : registry_(registry), fleet_(fleet), timeouts_(timeouts) {}

  // Asks for the records of loads that are unknown or doubtful. Call it before the loads advance.
  void AskAboutLoadTasks(absl::Time now);

  // Drops the parts of workers that have lost their seats, and loans that are of no more use.
  void Drop(absl::Time now);

 private:
  void SendDrop(const std::string& worker, uint64_t load, bool for_peer_transfer, absl::Time now);

  Registry& registry_;
  Fleet& fleet_;
  const Timeouts& timeouts_;
  // When each was last sent: by load and whether the part was committed; by worker, load and
  // whether it is a loan.
  std::map<std::pair<uint64_t, bool>, absl::Time> asked_;
  std::map<std::tuple<std::string, uint64_t, bool>, absl::Time> dropped_;
};

}  // namespace weightlift
