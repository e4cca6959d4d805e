#include "job/grpc/leader_end.h"

#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"

namespace weightlift {

LeaderEnd::LeaderEnd(Endpoint endpoint, std::string own_id, const Waker& waker)
    : own_id_(std::move(own_id)), waker_(waker), port_(std::move(endpoint)) {}

LeaderEnd::~LeaderEnd() { Shutdown(); }

bool LeaderEnd::Listen(grpc::Service* also) {
  grpc::ServerBuilder builder;
  port_.AddTo(builder);
  builder.RegisterService(service_.get());
  if (also != nullptr) builder.RegisterService(also);
  server_ = builder.BuildAndStart();
  return server_ != nullptr;
}

void LeaderEnd::Shutdown() {
  port_.SetClientPins({});  // Calls may still be waiting for them.
  links_.CloseAll();
  if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
  server_.reset();
}

std::vector<Delivery::FromWorker> LeaderEnd::Take() {
  const std::scoped_lock lock(mutex_);
  newcomers_.clear();
  return std::exchange(received_, {});
}

void LeaderEnd::Send(std::span<const Outgoing> commands) {
  std::vector<Outgoing> due(commands.begin(), commands.end());
  const std::scoped_lock lock(mutex_);
  std::erase_if(due, [&](const Outgoing& out) { return newcomers_.contains(out.worker); });
  links_.Send(due);
}

void LeaderEnd::StopTaking() {
  const std::scoped_lock lock(mutex_);
  taking_ = false;
}

absl::Status LeaderEnd::OnConnect(internal::WorkerMessage first) {
  const std::string worker = first.state().id();
  if (worker == own_id_) {
    return absl::AlreadyExistsError(absl::StrCat("the job's leader is worker ", worker));
  }
  if (taking_) newcomers_.insert(worker);
  Add({worker, std::move(first)});
  return absl::OkStatus();
}

void LeaderEnd::OnMessage(const std::string& worker, internal::WorkerMessage message) {
  Add({worker, std::move(message)});
}

void LeaderEnd::OnDisconnect(const std::string& worker) { Add({worker}); }

void LeaderEnd::Add(Delivery::FromWorker received) {
  if (!taking_) return;
  if (received_.empty()) waker_.Wake();
  received_.push_back(std::move(received));
}

}  // namespace weightlift
