#include "job/grpc/group_session.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/clock.h"
#include "base/status.h"
#include "job/grpc/follower_end.h"
#include "job/grpc/leader_end.h"
#include "job/local_job.h"
#include "loader/layout/boxes.h"
#include "loader/plan/spec.h"
#include "transport/peer_address.h"
#include "transport/socket_transport.h"
#include "transport/tls_identity.h"

namespace weightlift {
namespace {

// The ranks have only just agreed to connect.
constexpr absl::Duration kConnectTimeout = absl::Seconds(20);
constexpr absl::Duration kLeaveTimeout = absl::Seconds(5);

// A GroupSession that is its own Channel.
class GrpcGroupSession final : public GroupSession, private Channel {
 public:
  explicit GrpcGroupSession(Options options) : options_(std::move(options)) {}

  absl::Status Start() {
    if (options_.ranks == 1) return absl::OkStatus();
    const NetworkAddress own{.host = options_.ip};
    WL_ASSIGN_OR_RETURN(transport_,
                        NewSocketTransport({.landmark = own, .listen = own, .tls = options_.tls}));
    if (options_.tls) {
      WL_ASSIGN_OR_RETURN(identity_, TlsIdentity::New());
      introduction_ = PinOf(identity_.certificate);
    } else if (leads()) {
      introduction_ = NewSecret();
    }
    if (!leads()) return absl::OkStatus();
    leader_ = std::make_unique<LeaderEnd>(Endpoint{.address = own,
                                                   .tls = options_.tls,
                                                   .certificate = identity_.certificate,
                                                   .key = identity_.key,
                                                   .token = options_.tls ? "" : introduction_,
                                                   .pins_clients = options_.tls},
                                          "0", waker_);
    if (!leader_->Listen(nullptr)) return absl::UnavailableError("cannot listen on " + own.host);
    introduction_ = absl::StrCat(leader_->port().address().ToString(), " ", introduction_);
    return absl::OkStatus();
  }

  std::string introduction() const override { return introduction_; }

  absl::Status Connect(std::string_view introductions, const std::stop_token& stop) override {
    if (options_.ranks == 1) return absl::OkStatus();
    const std::stop_callback on_stop(stop, [&] { waker_.Wake(); });
    const std::vector<std::string> words = absl::StrSplit(introductions, ' ');
    if (words.size() < 2) return absl::InvalidArgumentError("rank 0 has not been introduced");
    if (!leads()) return ConnectToLeader(words[0], words[1], stop);
    leader_->port().SetClientPins({words.begin() + 1, words.end()});
    return AwaitFollowers(stop);
  }

  JobResult Run(Job job, internal::Boxes wanted, Devices devices,
                const std::stop_token& stop) override {
    job.record.set_id(++jobs_);
    job.record.set_memory(internal::LoadRecord::CALLERS);
    std::vector<internal::Boxes> all;
    all.push_back(std::move(wanted));
    const std::stop_callback on_stop(stop, [&] { waker_.Wake(); });
    if (!leads()) {
      internal::WorkerMessage message;
      *message.mutable_wanted() = std::move(all.front());
      follower_->Send(message);
    } else if (absl::Status gathered = GatherWanted(all, stop); gathered.ok()) {
      *job.record.mutable_boxes() = JoinBoxes(*job.scanned->offered.manifest(), all);
    } else {
      internal::Outcome outcome;
      *outcome.mutable_error() = ToError(gathered);
      if (!stop.stop_requested()) TellOutcome(outcome);
      return {.status = std::move(gathered)};
    }
    if (options_.ranks == 1) return RunLocalJob(std::move(job), std::move(devices), stop);

    for (uint32_t rank = 0; rank < options_.ranks; ++rank) {
      job.record.mutable_request()->add_workers(absl::StrCat(rank));
    }
    job.timeouts = {.reconnect = {}, .release = absl::Milliseconds(500), .news = {}};
    job.should_stop = [&] { return stop.stop_requested(); };
    WorkerRuntime runtime(std::move(devices), transport_,
                          {.host = {.worker_id = absl::StrCat(options_.rank)},
                           .label = options_.label,
                           .pools_lifetime = kPoolsLifetimeOfOneLoad},
                          waker_);
    JobResult result = RunJob(job, runtime, *this);
    // At once, so that no other rank waits for this one's reads to end.
    if (stop.stop_requested()) HangUp();
    return result;
  }

  absl::StatusOr<std::string> Consult(const absl::StatusOr<std::string>& says, Decide decide,
                                      const std::stop_token& stop) override {
    const std::stop_callback on_stop(stop, [&] { waker_.Wake(); });
    if (!leads()) return AskLeader(says, stop);
    absl::StatusOr<std::vector<std::string>> answers = GatherQuestions(says, stop);
    if (answers.ok()) answers = decide(*std::move(answers));
    if (stop.stop_requested() && !answers.ok()) return answers.status();
    std::vector<Outgoing> commands;
    for (uint32_t rank = 1; rank < options_.ranks; ++rank) {
      auto command = std::make_shared<internal::Command>();
      *command->mutable_answer()->mutable_error() = ToError(answers.status());
      if (answers.ok()) command->mutable_answer()->set_text(std::move((*answers)[rank]));
      commands.push_back({absl::StrCat(rank), std::move(command)});
    }
    if (leader_ != nullptr) leader_->Send(commands);
    WL_RETURN_IF_ERROR(answers.status());
    return std::move(answers->front());
  }

  void Leave(const std::stop_token& stop) override {
    const absl::Time deadline = SteadyNow() + kLeaveTimeout;
    while (leader_ != nullptr && !stop.stop_requested() && SteadyNow() < deadline) {
      TakeReceived();
      if (gone_.size() + 1 == options_.ranks) break;
      waker_.Wait(Worker::kPollInterval);
    }
    HangUp();
  }

  uint32_t rank() const override { return options_.rank; }

  bool failed_elsewhere() const override { return !leads() || !lost_.ok(); }

 private:
  absl::Status ConnectToLeader(const std::string& address, const std::string& credential,
                               const std::stop_token& stop) {
    Endpoint leader{
        .tls = options_.tls, .certificate = identity_.certificate, .key = identity_.key};
    WL_ASSIGN_OR_RETURN(leader.address, NetworkAddress::Parse(address));
    (options_.tls ? leader.pin : leader.token) = credential;
    follower_ = std::make_unique<FollowerEnd>(std::move(leader), waker_);
    internal::WorkerMessage hello;
    hello.mutable_state()->set_id(absl::StrCat(options_.rank));
    follower_->Send(hello);
    for (Commands none; !stop.stop_requested(); waker_.Wait(Worker::kPollInterval)) {
      const std::optional<absl::Status> ended = follower_->Receive(none);
      if (follower_->registered()) return absl::OkStatus();
      if (!ended.has_value()) continue;
      return absl::UnavailableError(
          absl::StrCat("cannot reach rank 0 at ", address, " (", ended->message(),
                       "); name the network interface in WEIGHTLIFT_IFNAME"));
    }
    return absl::CancelledError("interrupted");
  }

  absl::Status AwaitFollowers(const std::stop_token& stop) {
    const absl::Time deadline = SteadyNow() + kConnectTimeout;
    for (uint32_t rank = 1; rank < options_.ranks; ++rank) {
      for (TakeReceived(); !backlogs_.contains(absl::StrCat(rank)); TakeReceived()) {
        if (stop.stop_requested()) return absl::CancelledError("interrupted");
        if (SteadyNow() > deadline) {
          return absl::DeadlineExceededError(absl::StrCat("rank ", rank,
                                                          " has not connected to rank 0 after ",
                                                          absl::FormatDuration(kConnectTimeout)));
        }
        waker_.Wait(Worker::kPollInterval);
      }
    }
    return absl::OkStatus();
  }

  // Adds what each other rank wants. All that a rank has said before that is of an earlier job.
  absl::Status GatherWanted(std::vector<internal::Boxes>& all, const std::stop_token& stop) {
    while (all.size() < options_.ranks) {
      TakeReceived();
      if (stop.stop_requested()) return absl::CancelledError("interrupted");
      WL_RETURN_IF_ERROR(lost_);
      std::vector<Delivery::FromWorker>& backlog = backlogs_[absl::StrCat(all.size())];
      const auto wanted = std::ranges::find_if(backlog, [](const auto& one) {
        return one.message.has_value() && one.message->has_wanted();
      });
      if (wanted == backlog.end()) {
        waker_.Wait(Worker::kPollInterval);
        continue;
      }
      all.push_back(wanted->message.value().wanted());
      backlog.erase(backlog.begin(), wanted + 1);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> AskLeader(const absl::StatusOr<std::string>& says,
                                        const std::stop_token& stop) {
    if (follower_ == nullptr) return absl::CancelledError("interrupted");
    internal::WorkerMessage message;
    *message.mutable_question()->mutable_error() = ToError(says.status());
    if (says.ok()) message.mutable_question()->set_text(*says);
    follower_->Send(message);
    for (; !stop.stop_requested(); waker_.Wait(Worker::kPollInterval)) {
      Commands more;
      const bool has_ended = follower_->Receive(more).has_value();
      early_.insert(early_.end(), more.begin(), more.end());
      const auto found = std::ranges::find_if(early_, &internal::Command::has_answer);
      if (found != early_.end()) {
        const internal::Word answer = (*found)->answer();
        early_.erase(early_.begin(), found + 1);
        WL_RETURN_IF_ERROR(FromError(answer.error()));
        return answer.text();
      }
      if (has_ended) return absl::UnavailableError("rank 0 has left");
    }
    return absl::CancelledError("interrupted");
  }

  // Waits for every rank that is still there, also after an error. A rank's own error comes before
  // the loss of one.
  absl::StatusOr<std::vector<std::string>> GatherQuestions(const absl::StatusOr<std::string>& own,
                                                           const std::stop_token& stop) {
    std::vector<std::string> texts = {own.value_or("")};
    absl::Status error = own.status();
    while (texts.size() < options_.ranks) {
      TakeReceived();
      if (stop.stop_requested()) return absl::CancelledError("interrupted");
      const std::string rank = absl::StrCat(texts.size());
      std::vector<Delivery::FromWorker>& backlog = backlogs_[rank];
      const auto found = std::ranges::find_if(backlog, [](const auto& one) {
        return one.message.has_value() && one.message->has_question();
      });
      if (found != backlog.end()) {
        const internal::Word& question = found->message.value().question();
        error.Update(Annotate(FromError(question.error()), "rank " + rank));
        texts.push_back(question.text());
        backlog.erase(backlog.begin(), found + 1);
      } else if (gone_.contains(rank)) {
        texts.emplace_back();
      } else {
        waker_.Wait(Worker::kPollInterval);
      }
    }
    WL_RETURN_IF_ERROR(error);
    WL_RETURN_IF_ERROR(lost_);
    return texts;
  }

  void TakeReceived() {
    for (Delivery::FromWorker& one : leader_->Take()) {
      if (!one.message.has_value()) {
        lost_.Update(
            absl::UnavailableError(absl::StrCat("rank ", one.worker, " has left the job")));
        gone_.insert(one.worker);
      }
      backlogs_[one.worker].push_back(std::move(one));
    }
  }

  void HangUp() {
    if (leader_ != nullptr) leader_->Shutdown();
    follower_.reset();
  }

  bool leads() const override { return options_.rank == 0; }
  void SendCommands(std::span<const Outgoing> commands) override { leader_->Send(commands); }
  void SendToLeader(const internal::WorkerMessage& message) override { follower_->Send(message); }

  void Announce(internal::Outcome outcome) override {
    outcome.clear_record();
    TellOutcome(outcome);
    announced_ = std::move(outcome);
  }

  void TellOutcome(const internal::Outcome& outcome) {
    auto command = std::make_shared<internal::Command>();
    *command->mutable_outcome() = outcome;
    std::vector<Outgoing> commands;
    for (uint32_t rank = 1; rank < options_.ranks; ++rank)
      commands.push_back({absl::StrCat(rank), command});
    leader_->Send(commands);
  }

  Delivery Poll() override {
    Delivery delivery{.outcome = std::exchange(announced_, std::nullopt)};
    if (delivery.outcome.has_value()) return delivery;
    if (leads()) {
      TakeReceived();
      for (auto& [worker, backlog] : std::exchange(backlogs_, {})) {
        std::ranges::move(backlog, std::back_inserter(delivery.messages));
      }
      // A load that has not begun would wait for that rank to come back.
      delivery.cancel = lost_;
      return delivery;
    }
    const bool has_ended = follower_->Receive(delivery.commands).has_value();
    delivery.commands.insert(delivery.commands.begin(), early_.begin(), early_.end());
    early_.clear();
    if (!delivery.commands.empty() && delivery.commands.back()->has_outcome()) {
      delivery.outcome = delivery.commands.back()->outcome();
    } else if (has_ended) {
      *delivery.outcome.emplace().mutable_error() =
          ToError(absl::UnavailableError("rank 0 has left the job"));
    }
    return delivery;
  }

  const Options options_;
  const Waker waker_;
  TlsIdentity identity_;  // Empty without TLS.
  std::string introduction_;
  std::shared_ptr<Transport> transport_;
  uint64_t jobs_ = 0;
  std::unique_ptr<FollowerEnd> follower_;
  Commands early_;  // They came behind an answer.

  // On rank 0.
  std::unique_ptr<LeaderEnd> leader_;
  std::map<std::string, std::vector<Delivery::FromWorker>> backlogs_;  // By worker.
  std::optional<internal::Outcome> announced_;
  std::set<std::string> gone_;
  absl::Status lost_;  // Names the first rank that has left.
};

}  // namespace

absl::StatusOr<std::unique_ptr<GroupSession>> GroupSession::Open(Options options) {
  if (options.rank >= options.ranks)
    return absl::InvalidArgumentError("the rank is not among the ranks");
  auto session = std::make_unique<GrpcGroupSession>(std::move(options));
  WL_RETURN_IF_ERROR(session->Start());
  return session;
}

}  // namespace weightlift
