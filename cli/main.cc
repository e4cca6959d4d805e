#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>
#include <string>

#include "cli/client.h"
#include "cli/console.h"
#include "cli/dry_run.h"
#include "cli/flags.h"
#include "cli/launch.h"
#include "cli/one_shot.h"
#include "cli/serve.h"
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

// Where malloc fails, gRPC aborts or uses the null pointer.
void ExplainCrash(int signal, siginfo_t* info, void* /*context*/) {
  constexpr uintptr_t kNearNull = 1 << 16;
  if (errno == ENOMEM &&
      (signal == SIGABRT || reinterpret_cast<uintptr_t>(info->si_addr) < kNearNull)) {
    SayOutOfMemory();
    std::_Exit(1);
  }
  std::raise(signal);
}

void CatchCrashes() {
  for (const int signal : {SIGSEGV, SIGABRT}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_DFL) continue;  // A sanitizer's.
    action.sa_sigaction = ExplainCrash;
    action.sa_flags = SA_SIGINFO | SA_RESETHAND;
    sigaction(signal, &action, nullptr);
  }
}

int Run(const Flags& flags) {
  if (flags.json_logs) UseJsonLogs();
  switch (flags.subcommand) {
    case Subcommand::kInspect:
      return Finish(RunInspect(flags));
    case Subcommand::kPlan:
      return Finish(flags.coordinator.empty() ? RunPlan(flags) : RunClientPlan(flags));
    case Subcommand::kLoad:
      if (flags.one_shot) return RunOneShotHost(flags);
      return flags.coordinator.empty() ? RunLaunchedLoad(flags) : RunClientLoad(flags);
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
    case Subcommand::kNone:
      break;
  }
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
  weightlift::CatchCrashes();
  weightlift::ShareOneHeap();
  weightlift::RouteLibraryLogs();
  weightlift::RaiseOpenFileLimit();
  return weightlift::Run(weightlift::ParseFlags(argc, argv));
}
