// The commands that read only headers.
#pragma once

#include "absl/status/status.h"
#include "cli/flags.h"

namespace weightlift {

absl::Status RunInspect(const Flags& flags);
absl::Status RunPlan(const Flags& flags);

}  // namespace weightlift
