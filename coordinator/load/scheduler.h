// The decisions that one load cannot make by itself.
#pragma once

#include <cstdint>

#include "absl/time/time.h"
#include "coordinator/load/registry.h"
#include "coordinator/membership/admission.h"
#include "coordinator/membership/fleet.h"
#include "loader/plan/name_history.h"

namespace weightlift {

// The arbiter between loads: it decides when each starts, whether it fits beside the others, and
// which of them it displaces.
class Scheduler {
 public:
  // All arguments outlive the scheduler.
  Scheduler(const Registry& registry, const Fleet& fleet, const Timeouts& timeouts,
            NameHistories& histories)
      : registry_(registry), fleet_(fleet), timeouts_(timeouts), histories_(histories) {}

  // Makes the decision that the load's phase waits for, if it can be made yet.
  void Decide(LoadEntry& entry, absl::Time now) const;

  // What all admitted loads have yet to allocate.
  PoolBytes Reserved(const LoadEntry* except = nullptr) const;

 private:
  void Start(LoadEntry& entry, absl::Time now) const;
  void Admit(LoadEntry& entry, absl::Time now) const;
  void Choose(LoadEntry& entry, absl::Time now) const;
  void AdmitStaging(LoadEntry& entry, absl::Time now) const;
  void Stage(LoadEntry& entry, absl::Time now) const;
  void Supersede(LoadEntry& entry, absl::Time now) const;

  // The ledger to admit this load against, without what it has reserved itself.
  Ledger LedgerFor(const LoadEntry& entry) const;
  // Ends a load that does not fit, unless that may be about to change.
  void Refuse(Load& load, absl::Status verdict, absl::Time now) const;
  // The versions that the load frees before it allocates.
  LoadEntries Replaced(const LoadEntry& entry) const;
  absl::Status CheckUnattached(const LoadEntries& replaced) const;
  // Refuses a default name that another model has.
  absl::Status CheckNameIsFree(const LoadEntry& entry) const;

  const Registry& registry_;
  const Fleet& fleet_;
  const Timeouts& timeouts_;
  NameHistories& histories_;
};

}  // namespace weightlift
