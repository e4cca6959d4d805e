#include "job/grpc/one_shot_channel.h"

#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "job/grpc/follower_end.h"
#include "job/grpc/heartbeat_client.h"
#include "job/grpc/heartbeat_service.h"
#include "job/grpc/leader_end.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

// A OneShotChannel on which heartbeats carry the outcome, and say when to connect.
class GrpcOneShotChannel final : public OneShotChannel {
 public:
  explicit GrpcOneShotChannel(Options options) : options_(std::move(options)) {}

  ~GrpcOneShotChannel() override {
    heartbeats_.reset();
    if (leader_ != nullptr) leader_->Shutdown();
  }

  absl::Status Listen(const Endpoint& endpoint) {
    leader_ = std::make_unique<LeaderEnd>(endpoint, options_.role.worker_id(), options_.waker);
    service_ = std::make_unique<HeartbeatService>(options_.role, *leader_, options_.warn);
    if (leader_->Listen(service_.get())) return absl::OkStatus();
    return absl::FailedPreconditionError(
        absl::StrCat("host 0 cannot listen on ", endpoint.address.ToString(),
                     ": the port is in use, perhaps by another process with the index 0, or is "
                     "privileged, or the address is not this machine's"));
  }

  bool leads() const override { return leader_ != nullptr; }
  void SendCommands(std::span<const Outgoing> commands) override { leader_->Send(commands); }
  void SendToLeader(const internal::WorkerMessage& message) override {
    if (follower_ != nullptr) follower_->Send(message);
  }
  void Announce(internal::Outcome outcome) override { service_->Conclude(outcome); }
  bool HasUninformed(bool absent_too) override {
    return leads() && service_->HasUninformed(absent_too);
  }

  Delivery Poll() override {
    if (heartbeats_ == nullptr) {
      heartbeats_ = std::make_unique<HeartbeatClient>(options_.role, options_.waker,
                                                      options_.monitor, options_.log);
    }
    HeartbeatClient::News news = heartbeats_->news();
    Delivery delivery;
    if (news.outcome.has_value()) {
      follower_.reset();
      if (leads()) leader_->StopTaking();
      *delivery.outcome.emplace().mutable_error() = ToError(news.outcome->status());
      if (news.outcome->ok()) *delivery.outcome->mutable_record() = **std::move(news.outcome);
    } else if (leads()) {
      delivery.messages = leader_->Take();
    } else {
      Follow(news, delivery);
    }
    return delivery;
  }

 private:
  // After a connection has ended, the next invitation starts another. Host 0 gives up on a worker
  // that never gets through.
  void Follow(const HeartbeatClient::News& news, Delivery& delivery) {
    if (follower_ != nullptr &&
        (std::exchange(coordinator_, news.coordinator) != news.coordinator ||
         follower_->Receive(delivery.commands).has_value())) {
      follower_.reset();
    }
    if (std::exchange(invitations_, news.invitations) == news.invitations || follower_ != nullptr)
      return;
    coordinator_ = news.coordinator;
    follower_ = std::make_unique<FollowerEnd>(options_.role.dialed, options_.waker);
    delivery.reconnected = true;
  }

  const Options options_;
  std::unique_ptr<HeartbeatClient> heartbeats_;

  // On host 0.
  std::unique_ptr<LeaderEnd> leader_;
  std::unique_ptr<HeartbeatService> service_;

  // On the others.
  std::unique_ptr<FollowerEnd> follower_;
  uint64_t coordinator_ = 0;  // The one that `follower_` was invited by.
  uint64_t invitations_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<OneShotChannel>> OneShotChannel::Open(Options options) {
  const std::optional<Endpoint>& listening = options.role.listening;
  auto channel = std::make_unique<GrpcOneShotChannel>(std::move(options));
  if (listening.has_value()) WL_RETURN_IF_ERROR(channel->Listen(*listening));
  return channel;
}

}  // namespace weightlift
