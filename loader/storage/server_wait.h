// Waits that a server has asked this process for, as with Retry-After. They count as progress of
// its loads, since one may outlast the stall time-out. Thread-safe.
#pragma once

#include <cstdint>

#include "absl/time/time.h"

namespace weightlift {

// Records a wait that starts now.
void NoteServerWait(absl::Duration wait);

// A count that rises all through each such wait, and stands still at other times.
uint64_t ServerWaitSteps();

}  // namespace weightlift
