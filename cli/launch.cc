#include "cli/launch.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/child.h"
#include "cli/console.h"
#include "cli/group_job.h"
#include "cli/rendezvous.h"
#include "cli/signals.h"
#include "cli/worker_runtime.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

// By default mpirun binds each of one or two ranks to a single core.
void WarnOfNarrowBinding() {
  int neighbours = 0;
  if (!absl::SimpleAtoi(EnvironmentVariable("OMPI_COMM_WORLD_LOCAL_SIZE"), &neighbours)) return;
  const int share = static_cast<int>(std::thread::hardware_concurrency()) / std::max(neighbours, 1);
  if (UsableCores() >= std::min(share, 8)) return;
  Warn(absl::StrCat("this rank is bound to ", Count(UsableCores(), "core"),
                    ", which slows the load; give mpirun --bind-to none"));
}

// All ranks call it, and get the error of the first that has one.
absl::Status Agree(Group& group, const absl::Status& own) {
  v1::Error error = ToError(own);
  for (const std::string& bytes : group.AllGather(error.SerializeAsString())) {
    CHECK(error.ParseFromString(bytes));
    WL_RETURN_IF_ERROR(FromError(error));
  }
  return absl::OkStatus();
}

absl::StatusOr<WorkerRuntime> OpenRuntime(const Flags& flags, int rank, const Assignment& own,
                                          MpiPump* pump, const Waker& waker) {
  if (!flags.command.empty()) WL_RETURN_IF_ERROR(CheckProgram(flags.command.front()));
  return WorkerRuntime::OpenForJob(
      flags, pump == nullptr ? nullptr : pump->NewTransport(), own.devices,
      {.host = {.worker_id = absl::StrCat(rank), .own_checkpoint = flags.checkpoint},
       .label = own.label},
      waker);
}

// An error is the same on all ranks, and has not been printed.
absl::StatusOr<int> RunJob(std::unique_ptr<Group>& group, const Flags& flags) {
  WL_ASSIGN_OR_RETURN(const Assignment own, Rendezvous(*group, flags));
  if (group->rank() == 0) WarnOfNarrowBinding();
  const Waker& waker = CatchSignals();
  std::unique_ptr<MpiPump> pump = MpiPump::Join(*group);
  absl::StatusOr<WorkerRuntime> runtime = OpenRuntime(flags, group->rank(), own, pump.get(), waker);
  WL_RETURN_IF_ERROR(Agree(*group, Annotate(runtime.status(), own.label)));

  const int exit_status = GroupJob(*group, pump.get(), *runtime->worker, waker, flags).Run(own);
  if (exit_status != 0) ExitSoonWhateverHappens(exit_status);
  pump.reset();
  if (exit_status != 0 || flags.command.empty()) return exit_status;

  // From here on each rank is by itself, and MPI is the command's to use.
  group.reset();
  const absl::StatusOr<int> ended = runtime->RunCommand(flags.command, own.name, /*version=*/1);
  return ended.ok() ? *ended : Finish(Annotate(ended.status(), own.label));
}

}  // namespace

int RunLaunchedLoad(const Flags& flags) {
  absl::StatusOr<std::unique_ptr<Group>> group = JoinGroup();
  if (!group.ok()) return Finish(flags.error.ok() ? group.status() : flags.error);
  const absl::StatusOr<int> exit_status = RunJob(*group, flags);
  if (exit_status.ok()) return *exit_status;
  return (*group)->rank() == 0 ? Finish(exit_status.status()) : ExitStatusOf(exit_status.status());
}

}  // namespace weightlift
