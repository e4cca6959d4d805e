// The subcommands `fetch` and `verify`.
#pragma once

#include "absl/status/status.h"
#include "cli/flags.h"

namespace weightlift {

absl::Status RunFetch(const Flags& flags);
absl::Status RunVerify(const Flags& flags);

}  // namespace weightlift
