#include "cli/one_shot.h"

#include <cstdio>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "cli/console.h"
#include "cli/host_setup.h"
#include "cli/job_host.h"
#include "cli/json_log.h"
#include "cli/log_output.h"
#include "cli/one_shot_setup.h"
#include "cli/progress_display.h"
#include "cli/signals.h"
#include "cli/trace_file.h"
#include "coordinator/load/requests.h"
#include "job/grpc/one_shot_channel.h"
#include "job/resume.h"
#include "loader/storage/registry.h"
#include "monitor/start_monitor.h"

namespace weightlift {
namespace {

constexpr int kMostAttempts = 5;

// One host of a one-shot job, from its flags to its exit status.
class OneShotHost {
 public:
  explicit OneShotHost(const Flags& flags) : flags_(flags) {}

  int Run() {
    const absl::StatusOr<int> ended = LoadAndRun();
    int exit_status = ended.value_or(0);
    if (!ended.ok() && CaughtSignal() != 0) {
      SayError(absl::StrCat("ended by signal ", CaughtSignal(), " before the load was done"));
      exit_status = ExitStatusOfSignal(CaughtSignal());
    } else if (!ended.ok()) {
      exit_status = Finish(ended.status());
    }
    if (channel_ != nullptr) AwaitOtherHosts(/*absent_too=*/exit_status == 0);
    ExitSoonWhateverHappens(exit_status);
    return exit_status;
  }

  // The others, and a successor, must not have to wait for the worker's reads.
  ~OneShotHost() { channel_.reset(); }

 private:
  absl::StatusOr<int> LoadAndRun() {
    WL_RETURN_IF_ERROR(Open());
    const Job job = Describe();
    JobResult loaded = RunJob(job, *runtime_, *channel_);
    absl::Status reported = channel_->leads() ? Report(loaded) : absl::OkStatus();
    WL_RETURN_IF_ERROR(loaded.status);
    loaded = {.record = loaded.record};  // The rest can be large, and the command may run for long.
    WL_RETURN_IF_ERROR(ResumeLoad(job, *runtime_, loaded.record, [] {
      Say("the job has loaded already; reading this host's part from storage");
    }));
    NoteReady();
    if (flags_.command.empty()) return Finish(std::move(reported));
    // The other hosts' commands are starting, and would wait for this one.
    if (!reported.ok()) Warn(reported.message());
    std::fflush(stdout);
    const absl::StatusOr<int> ended = RunCommand(runtime_->worker(), flags_.command,
                                                 role_.request.name(), loaded.record.version());
    CatchSignals();
    return ended.ok() ? ended : Annotate(ended.status(), label());
  }

  absl::Status Open() {
    WL_ASSIGN_OR_RETURN(monitor_, StartMonitor({.address = flags_.metrics,
                                                .log = Say,
                                                .dropped_log_lines = DroppedLogLines}));
    if (monitor_ != nullptr) monitor_->SetReadiness(MonitorRole::kJob, "loading");
    WL_ASSIGN_OR_RETURN(role_, RoleFrom(flags_));
    NameWorkerInLog(role_.worker_id());
    WL_ASSIGN_OR_RETURN(channel_, OneShotChannel::Open({role_, waker_, monitor_.get(), Say, Warn}));
    if (role_.listening.has_value()) {
      WarnIfOpen(*role_.listening, "pose as a host of this job");
      Say(absl::StrCat("listening on ", role_.listening->address.ToString()));
      WL_ASSIGN_OR_RETURN(trace_, TraceFile::Open(flags_.trace));
    }
    return Annotate(OpenRuntime(), label());
  }

  absl::Status OpenRuntime() {
    WL_ASSIGN_OR_RETURN(auto transport, OpenHostTransport(flags_, role_));
    Worker::Options options{
        .host = {.worker_id = role_.worker_id()}, .label = label(), .host_index = role_.index()};
    WL_ASSIGN_OR_RETURN(runtime_, OpenJobRuntime(flags_, std::move(transport), role_.devices,
                                                 std::move(options), waker_));
    return absl::OkStatus();
  }

  Job Describe() {
    Job job;
    job.io.source = {NewAnyStorage(flags_.given_checkpoint), role_.request.spec().checkpoint()};
    job.should_stop = [] { return CaughtSignal() != 0; };
    job.monitor = monitor_.get();
    job.timeouts.stall = flags_.stall_timeout;
    job.restarts = {.awaits_replacements = true, .attempts = kMostAttempts};
    job.on_progress = [this](const v1::Model& model, const v1::Report& report) {
      display_.Show(model, report, SteadyNow());
    };
    job.on_restart = [this](const absl::Status& why) {
      Warn(absl::StrCat(why.message(), "; starting the load again"));
      display_ = {};
    };
    job.record.set_id(absl::ToUnixNanos(SteadyNow()));
    *job.record.mutable_request() = role_.request;
    // A load starts only when all workers have joined, and none joins once its host knows of a
    // success. So no command runs on what an earlier attempt may have left.
    job.record.mutable_request()->set_replace(true);
    return job;
  }

  absl::Status Report(const JobResult& loaded) {
    absl::Status traced = trace_.Write(loaded.timelines);
    if (!loaded.status.ok()) return traced;
    if (loaded.report.hosts().empty()) {
      if (!flags_.json && !flags_.digest && flags_.trace.empty()) return absl::OkStatus();
      return absl::DataLossError("the load's report was lost when host 0 restarted");
    }
    PrintJobResult(loaded, flags_);
    return traced;
  }

  void NoteReady() {
    Observe();
    observer_ = std::jthread([this](const std::stop_token& stop) {
      const std::stop_callback on_stop(stop, [&] { waker_.Wake(); });
      for (; !stop.stop_requested(); waker_.Wait(absl::Seconds(5))) Observe();
    });
  }

  // After the load, when no coordinator hears of the worker any more.
  void Observe() {
    runtime_->worker().Reconnected();
    const internal::WorkerMessage message = runtime_->worker().Collect(SteadyNow()).front();
    std::string lost;
    for (const internal::LoadTaskState& load_task : message.state().load_tasks()) {
      if (!load_task.reload_error().empty())
        lost = "the model is incomplete: " + load_task.reload_error();
    }
    if (std::exchange(lost_, lost) != lost && !lost.empty()) Warn(lost);
    if (monitor_ == nullptr) return;
    monitor_->ObserveWorker(message);
    monitor_->SetReadiness(MonitorRole::kJob, lost.empty() ? "" : "the model is incomplete");
  }

  // A host that seems gone may be restarting, and would then need host 0 to get its weights.
  void AwaitOtherHosts(bool absent_too) {
    const absl::Time began = SteadyNow();
    bool said = false;
    // Those that are there learn the outcome within a second, so a signal does not cut that short.
    while (channel_->HasUninformed(absent_too && CaughtSignal() == 0)) {
      const absl::Duration waited = SteadyNow() - began;
      if (waited > WaitOf(role_.request) + absl::Seconds(1)) {
        return Warn("some host has not learned that the load is over");
      }
      if (waited > absl::Seconds(1) && !std::exchange(said, true)) {
        Say("waiting for the other hosts to learn that the load is over");
      }
      absl::SleepFor(absl::Milliseconds(10));
    }
  }

  const std::string& label() const { return role_.heartbeat.label(); }

  const Flags& flags_;
  const Waker& waker_ = CatchSignals();
  std::unique_ptr<Monitor> monitor_;
  HostRole role_;
  std::unique_ptr<WorkerRuntime> runtime_;
  std::unique_ptr<OneShotChannel> channel_;
  TraceFile trace_;
  ProgressDisplay display_;
  std::string lost_;       // Why the model cannot be attached to, as last logged.
  std::jthread observer_;  // Keeps the metrics fresh once the load is over.
};

}  // namespace

int RunOneShotHost(const Flags& flags) {
  LogInBackground();
  return OneShotHost(flags).Run();
}

}  // namespace weightlift
