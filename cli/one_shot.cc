#include "cli/one_shot.h"

#include <cstdio>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/console.h"
#include "cli/heartbeat.h"
#include "cli/host_setup.h"
#include "cli/json_log.h"
#include "cli/load_events.h"
#include "cli/log_output.h"
#include "cli/one_shot_rejoin.h"
#include "cli/one_shot_setup.h"
#include "cli/signals.h"
#include "cli/trace_file.h"
#include "cli/worker_runtime.h"
#include "coordinator/load/requests.h"
#include "job/grpc/one_shot_server.h"
#include "monitor/start_monitor.h"

namespace weightlift {
namespace {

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
    if (server_ != nullptr && server_->HasConcluded())
      AwaitOtherHosts(/*absent_too=*/exit_status == 0);
    ExitSoonWhateverHappens(exit_status);
    return exit_status;
  }

  // The others, and a successor, must not have to wait for the worker's reads.
  ~OneShotHost() {
    conductor_ = {};
    heartbeat_.reset();
    server_.reset();
  }

 private:
  absl::StatusOr<int> LoadAndRun() {
    WL_RETURN_IF_ERROR(Open());
    const absl::StatusOr<internal::LoadRecord> loaded = AwaitLoad();
    absl::Status reported = server_ == nullptr ? absl::OkStatus() : Report(loaded);
    WL_RETURN_IF_ERROR(loaded.status());
    WL_RETURN_IF_ERROR(Annotate(
        EnsurePart(*runtime_->worker, worker_waker_, *loaded, flags_.stall_timeout), label()));
    NoteReady();
    if (flags_.command.empty()) return Finish(std::move(reported));
    // The other hosts' commands are starting, and would wait for this one.
    if (!reported.ok()) Warn(reported.message());
    std::fflush(stdout);
    const absl::StatusOr<int> ended =
        runtime_->RunCommand(flags_.command, role_.request.name(), loaded->version());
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
    if (role_.listening.has_value()) WL_RETURN_IF_ERROR(Listen());
    WL_RETURN_IF_ERROR(Annotate(OpenRuntime(), label()));
    heartbeat_.emplace(role_, *runtime_->worker, worker_waker_, signals_, monitor_.get());
    if (server_ == nullptr) return absl::OkStatus();
    conductor_ = std::jthread([this](const std::stop_token& stop) {
      server_->Conduct({.on_event = [&](const v1::LoadEvent& event) { events_.Add(event); },
                        .on_retry =
                            [&](const absl::Status& why) {
                              Warn(absl::StrCat(why.message(), "; starting the load again"));
                              events_ = {};
                            }},
                       stop);
    });
    return absl::OkStatus();
  }

  absl::Status Listen() {
    WL_ASSIGN_OR_RETURN(server_, OneShotServer::Start({.endpoint = *role_.listening,
                                                       .request = role_.request,
                                                       .host_zero = role_.heartbeat,
                                                       .stall_timeout = flags_.stall_timeout,
                                                       .warn = Warn,
                                                       .monitor = monitor_.get()}));
    WarnIfOpen(*role_.listening, "pose as a host of this job");
    Say(absl::StrCat("listening on ", role_.listening->address.ToString()));
    WL_ASSIGN_OR_RETURN(trace_, TraceFile::Open(flags_.trace));
    return absl::OkStatus();
  }

  absl::Status OpenRuntime() {
    WL_ASSIGN_OR_RETURN(auto transport, OpenHostTransport(flags_, role_));
    Worker::Options options{.host = {.worker_id = role_.worker_id(),
                                     .own_checkpoint = role_.request.spec().checkpoint()},
                            .label = label(),
                            .host_index = role_.index()};
    WL_ASSIGN_OR_RETURN(runtime_,
                        WorkerRuntime::OpenForJob(flags_, std::move(transport), role_.devices,
                                                  std::move(options), worker_waker_));
    return absl::OkStatus();
  }

  absl::StatusOr<internal::LoadRecord> AwaitLoad() {
    std::optional<absl::StatusOr<internal::LoadRecord>> outcome;
    while (CaughtSignal() == 0 && !(outcome = heartbeat_->outcome()).has_value()) {
      signals_.Wait(absl::Hours(1));
    }
    conductor_ = {};
    return std::move(outcome).value_or(absl::CancelledError("interrupted"));
  }

  absl::Status Report(const absl::StatusOr<internal::LoadRecord>& loaded) {
    absl::Status traced = trace_.Write(events_.timelines);
    if (!loaded.ok()) return traced;
    if (events_.model.state() != v1::Model::READY) {
      if (!flags_.json && !flags_.digest && flags_.trace.empty()) return absl::OkStatus();
      return absl::DataLossError("the load's report was lost when host 0 restarted");
    }
    if (flags_.command.empty() || flags_.json || flags_.digest) {
      events_.Print(flags_.json);
    } else {
      // Leaves stdout to the command.
      Say(absl::StrFormat("loaded %s in %.2f s", Quote(events_.model.name()),
                          events_.model.report().seconds()));
    }
    events_ = {};
    return traced;
  }

  void NoteReady() {
    Observe();
    observer_ = std::jthread([this](const std::stop_token& stop) {
      const std::stop_callback on_stop(stop, [&] { worker_waker_.Wake(); });
      for (; !stop.stop_requested(); worker_waker_.Wait(absl::Seconds(5))) Observe();
    });
  }

  // After the load, when no coordinator hears of the worker any more.
  void Observe() {
    runtime_->worker->Reconnected();
    const internal::WorkerMessage message = runtime_->worker->Collect(SteadyNow()).front();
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
    while (server_->HasUninformed(absent_too && CaughtSignal() == 0)) {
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
  const Waker& signals_ = CatchSignals();
  const Waker worker_waker_;
  std::unique_ptr<Monitor> monitor_;
  HostRole role_;
  std::optional<WorkerRuntime> runtime_;
  std::optional<HeartbeatClient> heartbeat_;
  std::string lost_;       // Why the model cannot be attached to, as last logged.
  std::jthread observer_;  // Keeps the metrics fresh once the load is over.

  // On host 0.
  std::unique_ptr<OneShotServer> server_;
  TraceFile trace_;
  LoadEvents events_;  // The conductor's, while that runs.
  std::jthread conductor_;
};

}  // namespace

int RunOneShotHost(const Flags& flags) {
  LogInBackground();
  return OneShotHost(flags).Run();
}

}  // namespace weightlift
