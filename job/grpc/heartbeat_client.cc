#include "job/grpc/heartbeat_client.h"

#include <algorithm>
#include <condition_variable>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "coordinator/load/requests.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

constexpr absl::Duration kCallAgain = absl::Milliseconds(250);
// Host 0 may be gone for as long as the command runs, and each try is a DNS query.
constexpr absl::Duration kCallAgainWhileRunning = absl::Seconds(2);
// Host 0 listens before it dials itself, so a first call that keeps failing is a fault in the TLS
// files.
constexpr absl::Duration kWaitForSelf = absl::Seconds(3);

void PauseUnlessStopped(absl::Duration pause, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, absl::ToChronoNanoseconds(pause),
                                         [] { return false; });
}

}  // namespace

HeartbeatClient::HeartbeatClient(const HostRole& role, const Waker& waker, Monitor* monitor,
                                 std::function<void(std::string_view)> log)
    : role_(role),
      waker_(waker),
      monitor_(monitor),
      log_(std::move(log)),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

HeartbeatClient::News HeartbeatClient::news() const {
  const std::scoped_lock lock(mutex_);
  return news_;
}

void HeartbeatClient::Run(const std::stop_token& stop) {
  if (role_.index() == 0 && role_.request.workers_size() > 1 &&
      !role_.coordinator.address.IsLoopback()) {
    lookout_ = std::jthread([this](const std::stop_token& own) { LookForOtherHostZero(own); });
  }
  const absl::StatusOr<internal::LoadRecord> outcome = AwaitOutcome(stop);
  lookout_.request_stop();
  if (heartbeat_.informed()) {
    // Before this process may exit, since host 0 stays until it has heard this from all.
    if (outcome.ok()) *heartbeat_.mutable_loaded() = *outcome;
    client_.Heartbeat(heartbeat_, stop).IgnoreError();
  }
  {
    const std::scoped_lock lock(mutex_);
    news_.outcome = outcome;
  }
  waker_.Wake();
  if (outcome.ok()) KeepIndex(*outcome, stop);
}

absl::StatusOr<internal::LoadRecord> HeartbeatClient::AwaitOutcome(const std::stop_token& stop) {
  const std::string host_zero = absl::StrCat("host 0 at ", role_.dialed.address.ToString());
  absl::Duration wait = role_.index() == 0 ? kWaitForSelf : WaitOf(role_.request);
  std::optional<absl::Time> lost;
  while (!stop.stop_requested()) {
    {
      const std::scoped_lock lock(mutex_);
      WL_RETURN_IF_ERROR(other_host_zero_);
    }
    absl::StatusOr<internal::HeartbeatResponse> response = client_.Heartbeat(heartbeat_, stop);
    if (stop.stop_requested()) break;
    if (monitor_ != nullptr) monitor_->ObserveConnection(response.ok());
    if (absl::IsUnavailable(response.status())) {
      const std::string_view why = response.status().message();
      if (!lost.has_value()) log_(absl::StrCat("waiting for ", host_zero, " (", why, ")"));
      lost = lost.value_or(SteadyNow());
      if (SteadyNow() - *lost >= wait) {
        return absl::DeadlineExceededError(absl::StrCat(
            "cannot reach ", host_zero, " after ", absl::FormatDuration(wait),
            ": it has not started, has ended, or does not match the TLS flags (", why, ")"));
      }
      PauseUnlessStopped(kCallAgain, stop);
      continue;
    }
    WL_RETURN_IF_ERROR(response.status());
    lost.reset();
    wait = WaitOf(role_.request);
    switch (response->state()) {
      case internal::HeartbeatResponse::LOADING:
        NoteInvitation(response->coordinator());
        break;
      case internal::HeartbeatResponse::LOADED:
        heartbeat_.set_informed(true);
        return std::move(*response->mutable_loaded());
      case internal::HeartbeatResponse::FAILED:
        heartbeat_.set_informed(true);
        WL_RETURN_IF_ERROR(FromError(response->error()));
        return absl::UnknownError("host 0 says that the load has failed, but not why");
      default:
        PauseUnlessStopped(kCallAgain, stop);
    }
  }
  return absl::CancelledError("interrupted");
}

void HeartbeatClient::NoteInvitation(uint64_t coordinator) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(news_.coordinator, coordinator) != coordinator && role_.index() != 0) {
    log_(absl::StrCat(heartbeat_.label(), " has joined the job"));
  }
  ++news_.invitations;
  waker_.Wake();
}

void HeartbeatClient::KeepIndex(const internal::LoadRecord& loaded, const std::stop_token& stop) {
  heartbeat_.clear_loaded();
  while (!stop.stop_requested()) {
    const absl::StatusOr<internal::HeartbeatResponse> response =
        client_.Heartbeat(heartbeat_, stop);
    if (monitor_ != nullptr) monitor_->ObserveConnection(response.ok());
    if (response.ok() && response->state() == internal::HeartbeatResponse::LOADED) {
      heartbeat_.clear_loaded();
      continue;
    }
    const bool has_news = response.ok() &&
                          response->state() == internal::HeartbeatResponse::LOADING &&
                          !heartbeat_.has_loaded();
    *heartbeat_.mutable_loaded() = loaded;
    if (!has_news) PauseUnlessStopped(kCallAgainWhileRunning, stop);
  }
}

// Host 0 dials itself without its name. If that name leads to another process, this one would wait
// in vain.
void HeartbeatClient::LookForOtherHostZero(const std::stop_token& stop) {
  OneShotClient by_name(role_.coordinator);
  for (; !stop.stop_requested(); PauseUnlessStopped(kCallAgainWhileRunning, stop)) {
    const absl::Status status = by_name.Heartbeat(role_.heartbeat, stop).status();
    if (status.ok()) return;
    if (!absl::IsAlreadyExists(status)) continue;
    const std::scoped_lock lock(mutex_);
    other_host_zero_ = status;
    return;
  }
}

}  // namespace weightlift
