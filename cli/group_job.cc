#include "cli/group_job.h"

#include <csignal>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/console.h"
#include "cli/report_output.h"
#include "cli/signals.h"
#include "coordinator/load/model_view.h"
#include "weightlift/internal/group.pb.h"

namespace weightlift {
namespace {

// MPI has no way to sleep until a message comes, and its own waits spin on a core that the load
// needs. So we poll: quickly while messages flow, and seldom while the load runs.
constexpr absl::Duration kShortestNap = absl::Microseconds(50);
constexpr absl::Duration kLongestNap = absl::Milliseconds(2);
constexpr absl::Duration kSignOfLife = absl::Seconds(1);

std::shared_ptr<const std::string> Encode(const google::protobuf::Message& message) {
  return std::make_shared<const std::string>(message.SerializeAsString());
}

template <typename Message>
Message Decode(const std::string& bytes) {
  Message message;
  CHECK(message.ParseFromString(bytes));
  return message;
}

}  // namespace

int GroupJob::Run(const Assignment& own) {
  if (const int refused = OpenTrace(); refused != 0) return refused;
  if (group_.rank() == 0) Submit(own);
  bool interrupted = false;
  absl::Duration nap = kShortestNap;
  for (absl::Time turn = SteadyNow(); !exit_status_.has_value();) {
    active_ = false;
    while (const std::optional<Group::Message> message = group_.Poll()) {
      Deliver(message->from, message->tag, message->bytes);
    }
    for (const internal::WorkerMessage& message : worker_.Collect(SteadyNow())) {
      Send(0, kWorkerMessage, Encode(message));
    }
    if (CaughtSignal() != 0 && !std::exchange(interrupted, true)) {
      internal::Interrupted notice;
      notice.set_label(own.label);
      notice.set_signal(CaughtSignal());
      Send(0, kInterrupted, Encode(notice));
    }
    const absl::Time last_turn = std::exchange(turn, SteadyNow());
    coordinator_ != nullptr ? Coordinate() : WatchCoordinator(turn - last_turn, own.label);
    nap = active_ ? kShortestNap : std::min(2 * nap, kLongestNap);
    if (pump_ != nullptr) {
      pump_->Wait(waker_, active_ ? absl::ZeroDuration() : nap);
    } else if (!active_) {
      waker_.Wait(Worker::kPollInterval);
    }
  }
  return *exit_status_;
}

int GroupJob::OpenTrace() {
  if (flags_.trace.empty()) return 0;
  internal::Verdict verdict;
  if (group_.rank() == 0) {
    absl::StatusOr<TraceFile> opened = TraceFile::Open(flags_.trace);
    verdict.set_exit_status(Finish(opened.status()));
    if (opened.ok()) trace_ = *std::move(opened);
  }
  return Decode<internal::Verdict>(group_.AllGather(verdict.SerializeAsString())[0]).exit_status();
}

void GroupJob::Submit(const Assignment& own) {
  // Exiting frees everything anyway, so a host that is slow to let go is not waited for.
  coordinator_ = std::make_unique<Coordinator>(
      Timeouts{.stall = flags_.stall_timeout, .release = absl::Milliseconds(500), .news = {}},
      /*first_id=*/1);
  v1::LoadRequest request;
  request.set_name(own.name);
  *request.mutable_spec() = own.spec;
  for (int rank = 0; rank < group_.size(); ++rank) request.add_workers(absl::StrCat(rank));
  const absl::StatusOr<Coordinator::Ticket> ticket = coordinator_->Submit(request, SteadyNow());
  CHECK_OK(ticket);  // The roll call has checked the request.
  ticket_ = *ticket;
}

void GroupJob::Send(int to, Tag tag, std::shared_ptr<const std::string> bytes) {
  if (to == group_.rank()) return Deliver(to, tag, *bytes);
  active_ = true;
  group_.Send(to, tag, std::move(bytes));
}

void GroupJob::Broadcast(Tag tag, const std::shared_ptr<const std::string>& bytes) {
  for (int rank = 0; rank < group_.size(); ++rank) Send(rank, tag, bytes);
}

void GroupJob::WatchCoordinator(absl::Duration turn, const std::string& label) {
  if (!silence_.has_value()) return;
  // A turn that took long was a pause of this rank's own.
  *silence_ += std::min(turn, kSignOfLife);
  // Rank 1 speaks for all. The others step in only if it has stalled too.
  if (*silence_ < flags_.stall_timeout + kSignOfLife * (group_.rank() == 1 ? 2 : 7)) return;
  // Leaving the group would wait for rank 0.
  group_.Abort(Finish(absl::DeadlineExceededError(
      absl::StrCat("rank 0 has stalled: ", label, " has heard nothing from it for ",
                   absl::FormatDuration(flags_.stall_timeout)))));
}

void GroupJob::Deliver(int from, int tag, const std::string& bytes) {
  active_ = true;
  if (tag == kAlive) {
    silence_ = absl::ZeroDuration();
  } else if (tag == kConcluding) {
    silence_.reset();
  } else if (tag == kCommand) {
    worker_.Handle(std::make_shared<const internal::Command>(Decode<internal::Command>(bytes)));
  } else if (tag == kWorkerMessage) {
    coordinator_->Receive(absl::StrCat(from), Decode<internal::WorkerMessage>(bytes), SteadyNow());
  } else if (tag == kInterrupted) {
    const auto notice = Decode<internal::Interrupted>(bytes);
    signal_ = notice.signal();
    const std::string cause =
        signal_ == SIGINT ? "interrupted" : absl::StrCat("ended by signal ", signal_);
    // Too late, once the commit has begun: the load is as good as done.
    coordinator_
        ->Cancel(ticket_->name(), Annotate(absl::CancelledError(cause), notice.label()),
                 SteadyNow())
        .IgnoreError();
  } else {
    exit_status_ = Decode<internal::Verdict>(bytes).exit_status();
  }
}

void GroupJob::Coordinate() {
  const absl::Time now = SteadyNow();
  const internal::Command* encoded = nullptr;
  std::shared_ptr<const std::string> bytes;
  for (const Outgoing& out : coordinator_->Advance(now)) {
    if (std::exchange(encoded, out.command.get()) != out.command.get()) bytes = Encode(*encoded);
    Send(std::stoi(out.worker), kCommand, bytes);
  }
  if (now >= next_sign_of_life_) {
    next_sign_of_life_ = now + kSignOfLife;
    Broadcast(kAlive, std::make_shared<std::string>());
  }
  const Load& load = ticket_->load;
  // All ranks are known to be there, so the wait for their first word is not worth a line.
  if (active_ && load.phase() != Load::Phase::kWaiting) {
    display_.Show(ViewOf(*ticket_, coordinator_->fleet()), load.report(), now);
  }
  if (load.phase() == Load::Phase::kResident || load.phase() == Load::Phase::kEnded) Conclude();
}

void GroupJob::Report() const {
  v1::Report report = ticket_->load.report();
  if (flags_.command.empty()) {
    report.clear_name();
    report.clear_version();
  } else if (!flags_.json && !flags_.digest) {
    // Leaves stdout to the command.
    return Say(absl::StrFormat("loaded %s in %.2f s", Quote(report.name()), report.seconds()));
  }
  const std::shared_ptr<const Digests> digests = ticket_->load.digests();
  const ShardList shards = [&](auto visit) {
    if (digests == nullptr) return;
    digests->ForEach([&](const v1::ShardReport& shard) {
      visit(shard);
      return true;
    });
  };
  PrintReport(report, shards, flags_.json);
}

void GroupJob::Conclude() {
  Broadcast(kConcluding, std::make_shared<std::string>());
  absl::Status outcome = ResultOf(ViewOf(*ticket_, coordinator_->fleet()));
  if (outcome.ok()) Report();
  outcome.Update(trace_.Write(ticket_->load.timelines()));
  internal::Verdict verdict;
  verdict.set_exit_status(Finish(outcome));
  if (absl::IsCancelled(outcome)) verdict.set_exit_status(ExitStatusOfSignal(signal_));
  Broadcast(kVerdict, Encode(verdict));
}

}  // namespace weightlift
