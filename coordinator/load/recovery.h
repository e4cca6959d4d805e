// What a coordinator does about a load that it finds on its workers after a restart.
//
// Where a rank has gone to another worker, the workers' records list different workers, and the one
// that was evicted may be the first to tell. Only the record of a load task that was committed is
// sure to be final.
#pragma once

#include "absl/time/time.h"
#include "coordinator/load/registry.h"
#include "coordinator/membership/fleet.h"

namespace weightlift {

// Only a load task that was committed can have had programs attached, and so be retired.
bool WasCommitted(const internal::LoadTaskState& load_task);

// Moves a load in kRecovering on, once its hosts' states tell how far it had come. A commit or a
// drop that any host has seen is finished on all. A load that none had committed is dropped, since
// its client has not been told that it succeeded, and may even have cancelled it.
void Recover(LoadEntry& entry, const Fleet& fleet, const Timeouts& timeouts, absl::Time now);

}  // namespace weightlift
