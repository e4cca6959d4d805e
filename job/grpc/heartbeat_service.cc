#include "job/grpc/heartbeat_service.h"

#include <algorithm>
#include <chrono>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "coordinator/load/requests.h"
#include "loader/plan/spec.h"
#include "loader/storage/address.h"
#include "transport/grpc/connection.h"

namespace weightlift {
namespace {

// How long a call is held when there is no news, and how often it is checked meanwhile for a
// caller that has hung up.
constexpr absl::Duration kHoldCall = absl::Milliseconds(800);
constexpr std::chrono::milliseconds kCheckCall(100);

}  // namespace

void HeartbeatService::Conclude(const internal::Outcome& outcome) {
  const absl::Status error = FromError(outcome.error());
  const std::scoped_lock lock(mutex_);
  error.ok() ? Settle(outcome.record()) : Settle(WithRefusals(error));
}

bool HeartbeatService::HasUninformed(bool absent_too) {
  const std::scoped_lock lock(mutex_);
  return outcome_.has_value() && membership_.HasUninformed(absent_too, SteadyNow());
}

grpc::ServerUnaryReactor* HeartbeatService::Heartbeat(grpc::CallbackServerContext* call,
                                                      const internal::HeartbeatRequest* caller,
                                                      internal::HeartbeatResponse* response) {
  grpc::ServerUnaryReactor* const reactor = call->DefaultReactor();
  const std::optional<absl::Status> status =
      Take({call, caller, response, reactor, SteadyNow() + kHoldCall});
  if (status.has_value()) reactor->Finish(ToGrpc(*status));
  return reactor;
}

std::optional<absl::Status> HeartbeatService::Take(const Call& call) {
  WL_RETURN_IF_ERROR(leader_.port().Authenticate(*call.context));
  const internal::HeartbeatRequest& caller = *call.caller;
  call.response->set_coordinator(role_.heartbeat.process());
  std::unique_lock lock(mutex_);
  const absl::StatusOr<Membership::Standing> standing = membership_.Admit(caller, SteadyNow());
  if (!standing.ok()) {
    NoteRefusal(caller.index(), standing.status());
    return standing.status();
  }
  if (*standing == Membership::Standing::kContested) return absl::OkStatus();
  if (*standing == Membership::Standing::kChanged && !outcome_.has_value()) {
    refusals_.erase(caller.index());
    // The link of a predecessor that has vanished would keep this host out for 20 s.
    lock.unlock();
    leader_.links().Evict(role_.request.workers(static_cast<int>(caller.index())));
    lock.lock();
  }
  if (caller.has_loaded() && IsOwnLoad(caller.loaded())) Settle(caller.loaded());

  if (*standing == Membership::Standing::kUnchanged && outcome_.has_value() == caller.informed()) {
    held_.push_back(call);
    return std::nullopt;
  }
  Fill(call);
  return absl::OkStatus();
}

void HeartbeatService::AnswerHeldCalls(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    const bool concluded = outcome_.has_value();
    const absl::Time now = SteadyNow();
    held_.remove_if([&](const Call& call) {
      const bool gone = call.context->IsCancelled();
      if (!gone && concluded == call.caller->informed() && now < call.due) return false;
      gone ? membership_.HangUp(*call.caller) : Fill(call);
      call.reactor->Finish(gone ? grpc::Status::CANCELLED : grpc::Status::OK);
      return true;
    });
    concluded_.wait_for(lock, stop, kCheckCall, [&] { return outcome_.has_value() != concluded; });
  }
}

void HeartbeatService::Fill(const Call& call) const {
  internal::HeartbeatResponse& response = *call.response;
  if (!outcome_.has_value()) {
    response.set_state(internal::HeartbeatResponse::LOADING);
  } else if (outcome_->ok()) {
    response.set_state(internal::HeartbeatResponse::LOADED);
    if (!call.caller->informed()) *response.mutable_loaded() = **outcome_;
  } else {
    response.set_state(internal::HeartbeatResponse::FAILED);
    *response.mutable_error() = ToError(outcome_->status());
  }
}

bool HeartbeatService::IsOwnLoad(const internal::LoadRecord& record) const {
  v1::LoadRequest request = record.request();
  request.clear_replace();
  request.mutable_spec()->set_trace(role_.request.spec().trace());
  return IsSameLoad(std::move(request), role_.request) &&
         (record.resolved_checkpoint().empty() || IsAddress(role_.request.spec().checkpoint()));
}

void HeartbeatService::Settle(absl::StatusOr<internal::LoadRecord> outcome) {
  if (outcome_.has_value()) return;
  outcome_ = std::move(outcome);
  concluded_.notify_all();
}

void HeartbeatService::NoteRefusal(uint32_t index, const absl::Status& refusal) {
  const std::string why(refusal.message());
  const uint32_t slot = std::min<uint32_t>(index, role_.request.workers_size());
  if (std::exchange(refusals_[slot], why) != why) warn_(why);
}

absl::Status HeartbeatService::WithRefusals(const absl::Status& error) const {
  if (!absl::IsDeadlineExceeded(error)) return error;
  for (const auto& [index, why] : refusals_) {
    if (membership_.IsPresent(index, SteadyNow())) continue;
    return {error.code(), absl::StrCat(error.message(), "; ", why)};
  }
  return error;
}

}  // namespace weightlift
