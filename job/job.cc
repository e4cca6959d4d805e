#include "job/job.h"

#include <optional>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/status.h"
#include "coordinator/coordinator.h"
#include "coordinator/load/model_view.h"
#include "coordinator/metrics_sampler.h"
#include "coordinator/pacer.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

// The coordinator of a job, on the host that leads it.
class Leader {
 public:
  Leader(const Job& job, WorkerRuntime& runtime, Channel& channel)
      : job_(job),
        runtime_(runtime),
        channel_(channel),
        coordinator_(job.timeouts, job.record.id()) {
    if (job.monitor != nullptr) sampler_.emplace(coordinator_, *job.monitor);
    Submit();
  }

  ~Leader() { NoteTurn(absl::InfiniteFuture()); }

  // Takes in what the hosts have said, and moves the load on. Returns how long it can wait for
  // more.
  absl::Duration Turn(Delivery& delivery) {
    // The workers are about to leave, which is not to count as a loss.
    if (announced_) return Worker::kPollInterval;
    const absl::Time now = SteadyNow();
    NoteTurn(now);
    for (auto& [worker, message] : delivery.messages) {
      message.has_value() ? coordinator_.Receive(worker, *std::move(message), now)
                          : coordinator_.Disconnect(worker, now);
      has_news_ = true;
    }
    // This is too late once the commit has begun, when the load is as good as done.
    if (!delivery.cancel.ok())
      coordinator_.Cancel(ticket_->name(), delivery.cancel, now).IgnoreError();
    if (now < next_pass_) return next_pass_ - now;

    std::vector<Outgoing> commands = coordinator_.Advance(now);
    const absl::Time passed = SteadyNow();
    next_pass_ = passed + pacer_.RestAfter(passed - now);
    const bool quiet = commands.empty();
    std::erase_if(commands, [&](const Outgoing& out) {
      if (out.worker != runtime_.worker_id()) return false;
      runtime_.worker().Handle(out.command, job_.io);
      return true;
    });
    channel_.SendCommands(commands);

    if (sampler_.has_value()) sampler_->Update(now);
    const std::optional<absl::Status> end = End();
    if ((std::exchange(has_news_, false) || end.has_value()) && job_.on_progress != nullptr) {
      job_.on_progress(ViewOf(*ticket_, coordinator_.fleet()), ticket_->load.report());
    }
    if (end.has_value()) Conclude(*end);
    return quiet && !end.has_value() ? Pacer::kTick : absl::ZeroDuration();
  }

  void AddFindings(JobResult& result) const {
    if (ticket_ == nullptr) return;
    const Load& load = ticket_->load;
    result.timelines = load.timelines();
    if (!result.status.ok() || load.phase() != Load::Phase::kResident) return;
    result.report = load.report();
    result.digests = load.digests();
  }

 private:
  void Submit() {
    ++attempts_;
    std::shared_ptr<const internal::WorkerMessage::Scanned> scanned;
    if (job_.scanned != nullptr) scanned = {job_.scanned, &job_.scanned->message};
    const auto ticket = coordinator_.SubmitJob(job_.record, scanned, job_.scanner, SteadyNow());
    if (!ticket.ok()) return Conclude(ticket.status());
    ticket_ = *ticket;
  }

  // Nothing while the load goes on.
  std::optional<absl::Status> End() const {
    const Load& load = ticket_->load;
    if (load.phase() == Load::Phase::kResident || load.phase() == Load::Phase::kEnded) {
      return ResultOf(ViewOf(*ticket_, coordinator_.fleet()));
    }
    if (job_.restarts.awaits_replacements || !load.can_replace_ranks()) return std::nullopt;
    for (uint32_t host = 0; host < load.ranks().size(); ++host) {
      if (!load.ranks()[host].missing()) continue;
      return Annotate(load.ranks()[host].why_missing, load.ranks().LabelOf(host));
    }
    return std::nullopt;
  }

  void Conclude(const absl::Status& status) {
    if (absl::IsAborted(status) && attempts_ < job_.restarts.attempts) {
      if (job_.on_restart != nullptr) job_.on_restart(status);
      return Submit();
    }
    internal::Outcome outcome;
    *outcome.mutable_error() = ToError(status);
    if (status.ok()) {
      *outcome.mutable_record() = ticket_->load.record();
      *outcome.mutable_report() = ticket_->load.report();
    }
    announced_ = true;
    channel_.Announce(std::move(outcome));
  }

  void NoteTurn(absl::Time when) const {
    if (job_.monitor != nullptr) job_.monitor->NoteTurn(MonitorRole::kCoordinator, when);
  }

  const Job& job_;
  WorkerRuntime& runtime_;
  Channel& channel_;
  Coordinator coordinator_;
  std::optional<MetricsSampler> sampler_;
  Coordinator::Ticket ticket_;  // Null if the request was refused.
  Pacer pacer_;
  absl::Time next_pass_ = absl::InfinitePast();
  int attempts_ = 0;
  bool has_news_ = false;
  bool announced_ = false;
};

}  // namespace

JobResult RunJob(const Job& job, WorkerRuntime& runtime, Channel& channel) {
  Worker& worker = runtime.worker();
  std::optional<Leader> leader;
  if (channel.leads()) leader.emplace(job, runtime, channel);
  JobResult result{.status = absl::CancelledError("interrupted")};
  while (!job.should_stop()) {
    Delivery delivery = channel.Poll();
    if (delivery.outcome.has_value()) {
      result = {.status = FromError(delivery.outcome->error()),
                .record = std::move(*delivery.outcome->mutable_record()),
                .report = std::move(*delivery.outcome->mutable_report())};
      break;
    }
    if (delivery.reconnected) worker.Reconnected();
    for (auto& command : delivery.commands) worker.Handle(std::move(command), job.io);
    for (internal::WorkerMessage& message : worker.Collect(SteadyNow())) {
      if (job.monitor != nullptr) job.monitor->ObserveWorker(message);
      if (leader.has_value()) {
        delivery.messages.push_back({runtime.worker_id(), std::move(message)});
      } else {
        channel.SendToLeader(message);
      }
    }
    channel.Wait(runtime.waker(),
                 leader.has_value() ? leader->Turn(delivery) : Worker::kPollInterval);
  }
  if (leader.has_value()) leader->AddFindings(result);
  return result;
}

}  // namespace weightlift
