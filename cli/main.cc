#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>
#include <string>

#include "cli/console.h"
#include "cli/dry_run.h"
#include "cli/fetch.h"
#include "cli/flags.h"
#include "cli/launch.h"
#include "cli/network.h"
#include "cli/signals.h"

namespace weightlift {
namespace {

// Else a file or a socket would take the number of a closed stream, and get what is printed. Using
// such a stream still fails.
void OccupyClosedStreams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", stream == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
}

// A worker keeps its files open from their check to the end of the load, and a sharded save can
// have thousands.
void RaiseOpenFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// Planning goes from thread to thread, and frees far more than it keeps. By default each thread
// would hold on to its own peak.
void ShareOneHeap() {
  mallopt(M_ARENA_MAX, 1);             // NOLINT(concurrency-mt-unsafe): there is one thread.
  mallopt(M_MMAP_THRESHOLD, 2 << 20);  // NOLINT(concurrency-mt-unsafe)
}

// Any thread can run out of memory, and none can go on from there.
[[noreturn]] void ExplainUncaughtException() {
  try {
    if (std::current_exception() != nullptr) throw;
  } catch (const std::bad_alloc&) {
    SayOutOfMemory();
    std::_Exit(1);
  } catch (const std::exception& error) {
    SayError(error.what());
  }
  std::abort();
}

int Run(const Flags& flags, char** argv) {
  const absl::Status network = EnsureNetwork(flags, argv);
  if (flags.json_logs) UseJsonLogs();
  if (!network.ok()) return Finish(network);
  if (InvolvesCoordinator(flags)) return RunWithCoordinator(flags);
  if (flags.subcommand == Subcommand::kInspect) return Finish(RunInspect(flags));
  if (flags.subcommand == Subcommand::kFetch) return Finish(RunFetch(flags));
  if (flags.subcommand == Subcommand::kVerify) return Finish(RunVerify(flags));
  if (flags.subcommand == Subcommand::kPlan) return Finish(RunPlan(flags));
  if (flags.subcommand == Subcommand::kLoad) return RunLaunchedLoad(flags);
  if (!flags.error.ok())
    return flags.names_coordinator ? Finish(flags.error) : RunLaunchedLoad(flags);
  Print(flags.help);
  return Finish(absl::OkStatus());
}

}  // namespace
}  // namespace weightlift

int main(int argc, char** argv) {
  weightlift::HeedSignalsAsFirstProcess();
  weightlift::OccupyClosedStreams();
  std::set_terminate(weightlift::ExplainUncaughtException);
  weightlift::ShareOneHeap();
  weightlift::RouteLibraryLogs();
  weightlift::RaiseOpenFileLimit();
  return weightlift::Run(weightlift::ParseFlags(argc, argv), argv);
}
