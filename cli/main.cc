#include <sys/resource.h>

#include "cli/console.h"
#include "cli/dry_run.h"
#include "cli/flags.h"
#include "cli/launch.h"

namespace weightlift {
namespace {

// A worker keeps its files open from their check to the end of the load, and a sharded save can
// have thousands.
void RaiseOpenFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

int Run(const Flags& flags) {
  switch (flags.subcommand) {
    case Subcommand::kInspect:
      return Finish(RunInspect(flags));
    case Subcommand::kPlan:
      return Finish(RunPlan(flags));
    case Subcommand::kLoad:
      return RunLaunchedLoad(flags);
    case Subcommand::kNone:
      break;
  }
  if (!flags.error.ok()) return RunLaunchedLoad(flags);
  Print(flags.help);
  return Finish(absl::OkStatus());
}

}  // namespace
}  // namespace weightlift

int main(int argc, char** argv) {
  weightlift::RaiseOpenFileLimit();
  return weightlift::Run(weightlift::ParseFlags(argc, argv));
}
