#include "job/mpi/mpi_channel.h"

#include <algorithm>
#include <csignal>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "loader/plan/spec.h"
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

void MpiChannel::Send(int to, Tag tag, std::shared_ptr<const std::string> bytes) {
  active_ = true;
  group_.Send(to, tag, std::move(bytes));
}

void MpiChannel::SendToOthers(Tag tag, const std::shared_ptr<const std::string>& bytes) {
  for (int rank = 1; rank < group_.size(); ++rank) Send(rank, tag, bytes);
}

void MpiChannel::SendCommands(std::span<const Outgoing> commands) {
  const internal::Command* encoded = nullptr;
  std::shared_ptr<const std::string> bytes;
  for (const Outgoing& out : commands) {
    if (std::exchange(encoded, out.command.get()) != out.command.get()) bytes = Encode(*encoded);
    Send(std::stoi(out.worker), kCommand, bytes);
  }
}

void MpiChannel::SendToLeader(const internal::WorkerMessage& message) {
  Send(0, kWorkerMessage, Encode(message));
}

void MpiChannel::Announce(internal::Outcome outcome) {
  internal::Ending ending;
  *ending.mutable_error() = outcome.error();
  ending.set_signal(signal_);
  SendToOthers(kOutcome, Encode(ending));
  announced_ = std::move(outcome);
}

Delivery MpiChannel::Poll() {
  Delivery delivery{.outcome = std::exchange(announced_, std::nullopt)};
  while (const std::optional<Group::Message> message = group_.Poll()) Receive(*message, delivery);
  if (const int signal = options_.caught_signal();
      signal != 0 && !std::exchange(interrupted_, true)) {
    const std::string cause =
        signal == SIGINT ? "interrupted" : absl::StrCat("ended by signal ", signal);
    internal::Ending ending;
    *ending.mutable_error() = ToError(Annotate(absl::CancelledError(cause), options_.label));
    ending.set_signal(signal);
    leads() ? Receive({.tag = kInterrupted, .bytes = *Encode(ending)}, delivery)
            : Send(0, kInterrupted, Encode(ending));
  }
  const absl::Time now = SteadyNow();
  if (!leads()) {
    WatchLeader(now - std::min(now, std::exchange(polled_, now)));
  } else if (now >= next_sign_of_life_) {
    next_sign_of_life_ = now + kSignOfLife;
    SendToOthers(kAlive, std::make_shared<std::string>());
  }
  return delivery;
}

void MpiChannel::Receive(const Group::Message& message, Delivery& delivery) {
  active_ = true;
  silence_ = absl::ZeroDuration();
  if (message.tag == kCommand) {
    delivery.commands.push_back(
        std::make_shared<const internal::Command>(Decode<internal::Command>(message.bytes)));
  } else if (message.tag == kWorkerMessage) {
    delivery.messages.push_back(
        {absl::StrCat(message.from), Decode<internal::WorkerMessage>(message.bytes)});
  } else if (message.tag != kAlive) {
    const auto ending = Decode<internal::Ending>(message.bytes);
    signal_ = ending.signal();
    if (message.tag == kInterrupted) delivery.cancel.Update(FromError(ending.error()));
    if (message.tag == kOutcome) *delivery.outcome.emplace().mutable_error() = ending.error();
  }
}

void MpiChannel::WatchLeader(absl::Duration turn) {
  // A turn that took long was a pause of this rank's own.
  silence_ += std::min(turn, kSignOfLife);
  // Rank 1 speaks for all. The others step in only if it has stalled too.
  if (silence_ < options_.stall_timeout + kSignOfLife * (group_.rank() == 1 ? 2 : 7)) return;
  // Leaving the group would wait for rank 0.
  group_.Abort(options_.on_stall(absl::DeadlineExceededError(
      absl::StrCat("rank 0 has stalled: ", options_.label, " has heard nothing from it for ",
                   absl::FormatDuration(options_.stall_timeout)))));
}

void MpiChannel::Wait(const Waker& waker, absl::Duration timeout) {
  if (pump_ == nullptr) return Channel::Wait(waker, timeout);
  const bool active = std::exchange(active_, false);
  nap_ = active ? absl::ZeroDuration() : std::clamp(2 * nap_, kShortestNap, kLongestNap);
  pump_->Wait(waker, std::min(nap_, timeout));
}

}  // namespace weightlift
