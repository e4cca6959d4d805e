#pragma once

#include "cli/flags.h"

namespace weightlift {

// `weightlift load` as one process or as a rank of mpirun. It also takes a command line that is
// wrong, so that of many ranks only one says so. Returns the exit status.
int RunLaunchedLoad(const Flags& flags);

}  // namespace weightlift
