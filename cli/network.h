// The command is two programs. `weightlift` links neither gRPC nor libcurl, which take longer to
// start than a small checkpoint takes to load. It hands whatever needs them to `weightlift-net`.
#pragma once

#include "cli/flags.h"

namespace weightlift {

// In `weightlift`, replaces the process with `weightlift-net` if the flags need that, and returns
// an error if it cannot. In `weightlift-net`, gives the process its usual name back.
absl::Status EnsureNetwork(const Flags& flags, char** argv);

// Runs a subcommand that has a coordinator, or is one. Returns the exit status.
int RunWithCoordinator(const Flags& flags);

inline bool InvolvesCoordinator(const Flags& flags) {
  return flags.subcommand != Subcommand::kNone &&
         (flags.subcommand >= Subcommand::kCoordinator || !flags.coordinator.empty());
}

}  // namespace weightlift
