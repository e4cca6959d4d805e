#include <utility>

#include "absl/time/clock.h"
#include "base/status.h"
#include "loader/storage/http/http.h"
#include "loader/storage/http/http_pool.h"
#include "loader/storage/http/retry_state.h"

namespace weightlift {

absl::StatusOr<HttpResponse> Fetch(const HttpRequest& request) {
  const auto settings = std::make_shared<const HttpSettings>(HttpSettings::FromEnvironment());
  const auto notification = std::make_shared<HttpNotification>();
  RetryState retry(JitterSeed());
  for (Redirect target;;) {
    WL_ASSIGN_OR_RETURN(const std::shared_ptr<HttpTry> attempt, NewTry(request, target));
    attempt->settings = settings;
    attempt->notification = notification;
    // The request is small, and reads may be waiting for the credentials that it brings.
    StartTry(attempt, /*urgent=*/true);
    while (!attempt->finished) notification->Wait(absl::Minutes(1));
    WL_ASSIGN_OR_RETURN(RetryState::Step step, retry.After(*attempt));
    if (step.kind == RetryState::Step::kAnswered) return std::move(attempt->response);
    absl::SleepFor(step.wait);
    target = std::move(step.target);
  }
}

}  // namespace weightlift
