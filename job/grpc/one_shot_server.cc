#include "job/grpc/one_shot_server.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "coordinator/load/requests.h"
#include "coordinator/server/follow.h"
#include "coordinator/server/services.h"
#include "job/grpc/membership.h"
#include "loader/plan/spec.h"
#include "loader/storage/address.h"
#include "transport/grpc/connection.h"
#include "weightlift/internal/one_shot.grpc.pb.h"

namespace weightlift {
namespace {

// How long a call is held when there is no news, and how often it is checked meanwhile for a
// caller that has hung up.
constexpr absl::Duration kHoldCall = absl::Milliseconds(800);
constexpr std::chrono::milliseconds kCheckCall(200);
constexpr int kMostAttempts = 5;

class GrpcOneShotServer final : public OneShotServer, private internal::OneShot::Service {
 public:
  explicit GrpcOneShotServer(Options options) : options_(std::move(options)) {}

  ~GrpcOneShotServer() override {
    runtime_.CloseAll();
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
  }

  absl::Status Listen() {
    grpc::ServerBuilder builder;
    port_.AddTo(builder);
    server_ = builder.RegisterService(fleet_.get()).RegisterService(this).BuildAndStart();
    if (server_ != nullptr) return absl::OkStatus();
    return absl::FailedPreconditionError(
        absl::StrCat("host 0 cannot listen on ", options_.endpoint.address.ToString(),
                     ": the port is in use, perhaps by another process with the index 0, or is "
                     "privileged, or the address is not this machine's"));
  }

  void Conduct(const Observer& observer, const std::stop_token& stop) override {
    const auto is_moot = [&] { return stop.stop_requested() || HasConcluded(); };
    for (int attempt = 1;; ++attempt) {
      absl::StatusOr<internal::LoadRecord> outcome = Attempt(observer, is_moot);
      if (is_moot()) return;
      if (absl::IsAborted(outcome.status()) && attempt < kMostAttempts) {
        observer.on_retry(outcome.status());
        continue;
      }
      // The workers are about to leave, which is not to count as a loss.
      if (outcome.ok()) runtime_.CloseAll();
      const std::scoped_lock lock(mutex_);
      return Conclude(outcome.ok() ? std::move(outcome) : WithRefusals(outcome.status()));
    }
  }

  bool HasConcluded() override {
    const std::scoped_lock lock(mutex_);
    return outcome_.has_value();
  }

  bool HasUninformed(bool absent_too) override {
    const std::scoped_lock lock(mutex_);
    return membership_.HasUninformed(absent_too, SteadyNow());
  }

 private:
  absl::StatusOr<internal::LoadRecord> Attempt(const Observer& observer, IsGone is_moot) {
    // A load starts only when all workers have joined, and none joins once its host knows of a
    // success. So no command runs on what an earlier attempt may have left.
    v1::LoadRequest request = options_.request;
    request.set_replace(true);
    absl::StatusOr<Coordinator::Ticket> ticket;
    runtime_.Act([&](Coordinator& coordinator, absl::Time now) {
      ticket = coordinator.Submit(request, now);
    });
    WL_RETURN_IF_ERROR(ticket.status());
    const absl::Status result =
        StreamLoad(runtime_, *ticket, is_moot, [&](const v1::LoadEvent& event) {
          observer.on_event(event);
          return true;
        });
    internal::LoadRecord record;
    runtime_.Act([&](Coordinator& coordinator, absl::Time now) {
      record = (*ticket)->load.record();
      if ((*ticket)->load.phase() != Load::Phase::kWaiting) return;
      coordinator.Cancel(request.name(), absl::CancelledError("not needed"), now).IgnoreError();
    });
    WL_RETURN_IF_ERROR(result);
    return record;
  }

  // A host that restarts reads what the record says, so a caller must not get to choose that.
  bool IsOwnLoad(const internal::LoadRecord& record) const {
    v1::LoadRequest request = record.request();
    request.clear_replace();
    request.mutable_spec()->set_trace(options_.request.spec().trace());
    return IsSameLoad(std::move(request), options_.request) &&
           (record.resolved_checkpoint().empty() ||
            IsAddress(options_.request.spec().checkpoint()));
  }

  grpc::Status Heartbeat(grpc::ServerContext* call, const internal::HeartbeatRequest* caller,
                         internal::HeartbeatResponse* response) override {
    return ToGrpc(Answer(*call, *caller, *response));
  }

  absl::Status Answer(grpc::ServerContext& call, const internal::HeartbeatRequest& caller,
                      internal::HeartbeatResponse& response) {
    WL_RETURN_IF_ERROR(port_.Authenticate(call));
    response.set_coordinator(options_.host_zero.process());
    std::unique_lock lock(mutex_);
    const absl::Time began = SteadyNow();
    const absl::StatusOr<Membership::Standing> standing = membership_.Admit(caller, began);
    if (!standing.ok()) {
      NoteRefusal(caller.index(), standing.status());
      return standing.status();
    }
    if (*standing == Membership::Standing::kContested) return absl::OkStatus();
    if (*standing == Membership::Standing::kChanged && !outcome_.has_value()) {
      refusals_.erase(caller.index());
      // The link of a predecessor that has vanished would keep this host out for 20 s.
      lock.unlock();
      runtime_.Evict(options_.request.workers(static_cast<int>(caller.index())));
      lock.lock();
    }
    if (caller.has_loaded() && IsOwnLoad(caller.loaded())) Conclude(caller.loaded());

    while (*standing == Membership::Standing::kUnchanged &&
           outcome_.has_value() == caller.informed() && SteadyNow() - began < kHoldCall) {
      concluded_.wait_for(lock, kCheckCall);
      if (!call.IsCancelled()) continue;
      membership_.HangUp(caller);
      return absl::CancelledError("the host has gone");
    }
    if (!outcome_.has_value()) {
      response.set_state(internal::HeartbeatResponse::LOADING);
    } else if (outcome_->ok()) {
      response.set_state(internal::HeartbeatResponse::LOADED);
      if (!caller.informed()) *response.mutable_loaded() = **outcome_;
    } else {
      response.set_state(internal::HeartbeatResponse::FAILED);
      *response.mutable_error() = ToError(outcome_->status());
    }
    return absl::OkStatus();
  }

  // The rest are called under the lock.

  // The first outcome stands.
  void Conclude(absl::StatusOr<internal::LoadRecord> outcome) {
    if (outcome_.has_value()) return;
    outcome_ = std::move(outcome);
    concluded_.notify_all();
  }

  void NoteRefusal(uint32_t index, const absl::Status& refusal) {
    const std::string why(refusal.message());
    const uint32_t slot = std::min<uint32_t>(index, options_.request.workers_size());
    if (std::exchange(refusals_[slot], why) != why) options_.warn(why);
  }

  // A host that was refused is the likely reason why one is missing.
  absl::Status WithRefusals(const absl::Status& error) const {
    if (!absl::IsDeadlineExceeded(error)) return error;
    for (const auto& [index, why] : refusals_) {
      if (membership_.IsPresent(index, SteadyNow())) continue;
      return {error.code(), absl::StrCat(error.message(), "; ", why)};
    }
    return error;
  }

  const Options options_;
  std::mutex mutex_;
  std::condition_variable concluded_;
  Membership membership_{static_cast<uint32_t>(options_.request.workers_size()),
                         options_.host_zero};
  std::map<uint32_t, std::string> refusals_;  // The latest for each index.
  std::optional<absl::StatusOr<internal::LoadRecord>> outcome_;

  CoordinatorRuntime runtime_{
      {.stall = options_.stall_timeout}, [](std::string_view /*line*/) {}, options_.monitor};
  ListeningPort port_{options_.endpoint};
  const std::unique_ptr<grpc::Service> fleet_ = NewFleetService(runtime_, port_);
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<OneShotServer>> OneShotServer::Start(Options options) {
  auto server = std::make_unique<GrpcOneShotServer>(std::move(options));
  WL_RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace weightlift
