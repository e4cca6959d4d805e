#include "cli/launch.h"

#include <algorithm>
#include <memory>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/machine.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/child.h"
#include "cli/console.h"
#include "cli/job_host.h"
#include "cli/progress_display.h"
#include "cli/request.h"
#include "cli/signals.h"
#include "cli/trace_file.h"
#include "job/mpi/mpi_channel.h"
#include "job/mpi/rendezvous.h"
#include "loader/storage/registry.h"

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

absl::StatusOr<Proposal> ProposalFrom(const Flags& flags, bool aloud) {
  WL_RETURN_IF_ERROR(flags.error);
  Proposal proposal{.name_is_default = flags.name.empty(),
                    .devices_are_default = flags.devices.empty()};
  WL_ASSIGN_OR_RETURN(proposal.spec, SpecFrom(flags));
  WL_ASSIGN_OR_RETURN(proposal.devices, DevicesFrom(flags, aloud));
  WL_ASSIGN_OR_RETURN(proposal.name, NameFrom(flags));
  return proposal;
}

absl::StatusOr<std::unique_ptr<WorkerRuntime>> OpenRuntime(const Flags& flags, int rank,
                                                           const Assignment& own, MpiPump* pump) {
  if (!flags.command.empty()) WL_RETURN_IF_ERROR(CheckProgram(flags.command.front()));
  return OpenJobRuntime(flags, pump == nullptr ? nullptr : pump->NewTransport(), own.devices,
                        {.host = {.worker_id = absl::StrCat(rank)},
                         .label = own.label,
                         .pools_lifetime = kPoolsLifetimeOfOneLoad},
                        CatchSignals());
}

// Returns the exit status, which is the same on all ranks. Only rank 0 prints.
int LoadTogether(Group& group, MpiPump* pump, WorkerRuntime& runtime, const Assignment& own,
                 const Flags& flags, TraceFile& trace) {
  ProgressDisplay display;
  Job job;
  job.io.source = {NewAnyStorage(flags.given_checkpoint), flags.checkpoint};
  // Exiting frees everything anyway, so a host that is slow to let go is not waited for.
  job.timeouts = {.stall = flags.stall_timeout, .release = absl::Milliseconds(500), .news = {}};
  job.on_progress = [&](const v1::Model& model, const v1::Report& report) {
    // All ranks are known to be there, so the wait for their first word is not worth a line.
    if (model.state() != v1::Model::WAITING) display.Show(model, report, SteadyNow());
  };
  job.record.set_id(1);
  *job.record.mutable_request() = own.request;
  MpiChannel channel(group, pump,
                     {.label = own.label,
                      .caught_signal = CaughtSignal,
                      .stall_timeout = flags.stall_timeout,
                      .on_stall = Finish});
  JobResult result = RunJob(job, runtime, channel);

  absl::Status status = result.status;
  if (channel.leads()) {
    if (flags.command.empty()) {
      result.report.clear_name();
      result.report.clear_version();
    }
    if (status.ok()) PrintJobResult(result, flags);
    status.Update(trace.Write(result.timelines));
    if (Finish(status) != 0 && status.ok())
      status = absl::DataLossError("the report was not written");
  }
  // After a failure, some rank may have stalled.
  if (result.status.ok()) status = Agree(group, status);
  return absl::IsCancelled(status) ? ExitStatusOfSignal(channel.signal()) : ExitStatusOf(status);
}

// An error is the same on all ranks, and has not been printed.
absl::StatusOr<int> LoadAndRun(std::unique_ptr<Group>& group, const Flags& flags) {
  const bool leads = group->rank() == 0;
  WL_ASSIGN_OR_RETURN(const Assignment own, Rendezvous(*group, ProposalFrom(flags, leads)));
  if (leads) WarnOfNarrowBinding();
  CatchSignals();
  std::unique_ptr<MpiPump> pump = MpiPump::Join(*group);
  const auto runtime = OpenRuntime(flags, group->rank(), own, pump.get());
  WL_RETURN_IF_ERROR(Agree(*group, Annotate(runtime.status(), own.label)));
  absl::StatusOr<TraceFile> trace = TraceFile::Open(leads ? flags.trace : "");
  if (!flags.trace.empty()) WL_RETURN_IF_ERROR(Agree(*group, trace.status()));

  const int exit_status = LoadTogether(*group, pump.get(), **runtime, own, flags, *trace);
  if (exit_status != 0) ExitSoonWhateverHappens(exit_status);
  pump.reset();
  if (exit_status != 0 || flags.command.empty()) return exit_status;

  // From here on each rank is by itself, and MPI is the command's to use.
  group.reset();
  const absl::StatusOr<int> ended =
      RunCommand((*runtime)->worker(), flags.command, own.request.name(), /*version=*/1);
  return ended.ok() ? *ended : Finish(Annotate(ended.status(), own.label));
}

}  // namespace

int RunLaunchedLoad(const Flags& flags) {
  absl::StatusOr<std::unique_ptr<Group>> group = JoinGroup();
  if (!group.ok()) return Finish(flags.error.ok() ? group.status() : flags.error);
  const absl::StatusOr<int> exit_status = LoadAndRun(*group, flags);
  if (exit_status.ok()) return *exit_status;
  return (*group)->rank() == 0 ? Finish(exit_status.status()) : ExitStatusOf(exit_status.status());
}

}  // namespace weightlift
