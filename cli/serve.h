// The commands that run until they are told to stop.
#pragma once

#include "absl/status/status.h"
#include "cli/flags.h"

namespace weightlift {

absl::Status RunCoordinator(const Flags& flags);
absl::Status RunWorker(const Flags& flags);

}  // namespace weightlift
