#include "cli/group_job.h"

#include <csignal>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "cli/console.h"
#include "cli/report_output.h"
#include "cli/signals.h"
#include "coordinator/model_view.h"
#include "loader/base/clock.h"
#include "loader/base/status.h"
#include "weightlift/internal/group.pb.h"

namespace weightlift {
namespace {

// MPI has no way to sleep until a message comes, and its own waits spin on a core that the load
// needs. So we poll: quickly while messages flow, and seldom while the load runs.
constexpr absl::Duration kShortestNap = absl::Microseconds(50);
constexpr absl::Duration kLongestNap = absl::Milliseconds(2);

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

int GroupJob::Run(const v1::LoadSpec& spec, const std::string& label) {
  if (group_.rank() == 0) Submit(spec);
  bool interrupted = false;
  absl::Duration nap = kShortestNap;
  while (!exit_status_.has_value()) {
    active_ = false;
    while (const std::optional<Group::Message> message = group_.Poll()) {
      Deliver(message->from, message->tag, message->bytes);
    }
    for (const internal::WorkerMessage& message : worker_.Collect(SteadyNow())) {
      Send(0, kWorkerMessage, Encode(message));
    }
    if (CaughtSignal() != 0 && !std::exchange(interrupted, true)) {
      internal::Interrupted notice;
      notice.set_label(label);
      notice.set_signal(CaughtSignal());
      Send(0, kInterrupted, Encode(notice));
    }
    if (coordinator_ != nullptr) Coordinate();
    nap = active_ ? kShortestNap : std::min(2 * nap, kLongestNap);
    if (!active_) waker_.Wait(group_.size() > 1 ? nap : Worker::kPollInterval);
  }
  return *exit_status_;
}

void GroupJob::Submit(const v1::LoadSpec& spec) {
  // Exiting frees everything anyway, so a host that is slow to let go is not waited for.
  coordinator_ = std::make_unique<Coordinator>(
      Timeouts{.stall = flags_.stall_timeout, .release = absl::Milliseconds(500)});
  v1::LoadRequest request;
  request.set_name("job");
  *request.mutable_spec() = spec;
  for (int rank = 0; rank < group_.size(); ++rank) request.add_workers(absl::StrCat(rank));
  const absl::StatusOr<uint64_t> load = coordinator_->Submit(request, SteadyNow());
  CHECK_OK(load);  // The roll call has checked the spec.
  load_ = *load;
}

void GroupJob::Send(int to, Tag tag, std::shared_ptr<const std::string> bytes) {
  if (to == group_.rank()) return Deliver(to, tag, *bytes);
  active_ = true;
  group_.Send(to, tag, std::move(bytes));
}

void GroupJob::Deliver(int from, int tag, const std::string& bytes) {
  active_ = true;
  if (tag == kCommand) {
    worker_.Handle(std::make_shared<const internal::Command>(Decode<internal::Command>(bytes)));
  } else if (tag == kWorkerMessage) {
    coordinator_->Receive(absl::StrCat(from), Decode<internal::WorkerMessage>(bytes), SteadyNow());
  } else if (tag == kInterrupted) {
    const auto notice = Decode<internal::Interrupted>(bytes);
    signal_ = notice.signal();
    const std::string cause =
        signal_ == SIGINT ? "interrupted" : absl::StrCat("ended by signal ", signal_);
    coordinator_->Abort(load_, Annotate(absl::CancelledError(cause), notice.label()), SteadyNow());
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
  const Load& load = *coordinator_->Find(load_);
  if (active_) display_.Show(ViewOf(load, coordinator_->fleet()), load.report(), now);
  if (load.phase() == Load::Phase::kResident || load.phase() == Load::Phase::kEnded) Conclude(load);
}

void GroupJob::Conclude(const Load& load) {
  absl::Status outcome = load.outcome();
  if (outcome.ok() && !IsWhole(load, coordinator_->fleet())) {
    outcome = absl::AbortedError(ViewOf(load, coordinator_->fleet()).detail());
  }
  if (outcome.ok()) {
    const std::shared_ptr<const Digests> digests = load.digests();
    PrintReport(load.report(),
                {digests == nullptr ? 0 : digests->size(), [&](size_t i) { return (*digests)[i]; }},
                flags_.json);
  }
  internal::Verdict verdict;
  verdict.set_exit_status(Finish(outcome));
  if (absl::IsCancelled(outcome)) verdict.set_exit_status(ExitStatusOfSignal(signal_));
  for (int rank = 0; rank < group_.size(); ++rank) Send(rank, kVerdict, Encode(verdict));
}

}  // namespace weightlift
