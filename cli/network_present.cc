// network.h for `weightlift-net`.
#include <sys/prctl.h>

#include "cli/client.h"
#include "cli/console.h"
#include "cli/network.h"
#include "cli/one_shot.h"
#include "cli/serve.h"

namespace weightlift {

absl::Status EnsureNetwork(const Flags& /*flags*/, char** /*argv*/) {
  prctl(PR_SET_NAME, "weightlift");  // For ps and pkill.
  return absl::OkStatus();
}

int RunWithCoordinator(const Flags& flags) {
  switch (flags.subcommand) {
    case Subcommand::kPlan:
      return Finish(RunClientPlan(flags));
    case Subcommand::kCoordinator:
      return Finish(RunCoordinator(flags));
    case Subcommand::kWorker:
      return Finish(RunWorker(flags));
    case Subcommand::kStatus:
      return Finish(RunStatus(flags));
    case Subcommand::kCancel:
      return Finish(RunCancel(flags));
    case Subcommand::kUnload:
      return Finish(RunUnload(flags));
    default:
      return flags.one_shot ? RunOneShotHost(flags) : RunClientLoad(flags);
  }
}

}  // namespace weightlift
