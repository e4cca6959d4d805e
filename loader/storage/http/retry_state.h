// What follows a try: a redirect, a retry, or the end. It only decides, and never sleeps.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "loader/storage/http/http_try.h"

namespace weightlift {

// `request` as it may be sent to `target`: to another origin, without its headers, body and
// signature.
absl::StatusOr<std::shared_ptr<HttpTry>> NewTry(HttpRequest request, const Redirect& target);

// The wait that a response's Retry-After asks for. A date is taken relative to the response's own,
// or else to `today`.
std::optional<absl::Duration> RetryAfter(const HttpResponse& response, absl::Time today);

// Says what the server answered, if that is a fault that a retry may mend.
std::optional<std::string> TransientAnswer(const HttpRequest& request,
                                           const HttpResponse& response);

// The retry state of one request: its redirects, failures and backoff.
class RetryState {
 public:
  // What to do after a try: take the response, follow a redirect, or wait and retry.
  struct Step {
    enum Kind : uint8_t { kAnswered, kRedirect, kRetry };
    Kind kind = kAnswered;
    Redirect target;
    absl::Duration wait;  // Before a retry.
  };

  explicit RetryState(uint32_t seed) : jitter_(seed) {}

  // The step after a try that has finished. UNAVAILABLE, with the last cause, when it is time to
  // give up.
  absl::StatusOr<Step> After(const HttpTry& attempt);

  // The step after a try that was answered, but not in full.
  absl::StatusOr<Step> AfterFailure(const HttpTry& attempt, std::string_view cause);

  // Some bytes have arrived, so the failures so far count no longer.
  void Progressed() { failures_ = 0; }

  int failures() const { return failures_; }

 private:
  std::minstd_rand jitter_;
  int redirects_ = 0;
  int failures_ = 0;
  int failures_in_all_ = 0;
  absl::Time failing_since_;
};

// A seed that differs between calls, and between processes, forked ones too.
uint32_t JitterSeed();

}  // namespace weightlift
