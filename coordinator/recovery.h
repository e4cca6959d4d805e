// What a coordinator does about a load that it finds on its workers after a restart.
#pragma once

#include "absl/time/time.h"
#include "coordinator/fleet.h"
#include "coordinator/load.h"

namespace weightlift {

// Moves a load in kRecovering on, once its hosts' states tell how far it had come. A commit or a
// drop that any host has seen is finished on all. A load that none had committed is dropped, since
// its client has not been told that it succeeded, and may even have cancelled it.
void Recover(Load& load, const Fleet& fleet, const Timeouts& timeouts, absl::Time now);

}  // namespace weightlift
