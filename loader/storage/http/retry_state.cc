#include "loader/storage/http/retry_state.h"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "base/totals.h"
#include "loader/storage/http/redirect_policy.h"
#include "loader/storage/http/url.h"
#include "loader/storage/server_wait.h"

namespace weightlift {
namespace {

constexpr int kMaxRedirects = 10;
// Limits on failures in a row, with no byte between them.
constexpr int kMaxFailures = 11;
constexpr absl::Duration kTimeout = absl::Minutes(3);
constexpr int kMaxFailuresInAll = 200;
// For a server that has never answered, whose address is more likely wrong than it is down.
constexpr int kMaxUnreachable = 5;
constexpr absl::Duration kUnreachableTimeout = absl::Seconds(3);

constexpr absl::Duration kFirstWait = absl::Milliseconds(50);
constexpr absl::Duration kLongestWait = absl::Seconds(10);
// The window of the Hub's rate limits.
constexpr absl::Duration kLongestRetryAfter = absl::Minutes(5);

bool IsRedirect(int status) {
  return status == 301 || status == 302 || status == 303 || status == 307 || status == 308;
}

bool MayPass(int status) {
  return status == 408 || status == 429 || (status / 100 == 5 && status != 501 && status != 505);
}

std::optional<absl::Time> ParseDate(const std::string& text) {
  const time_t time = curl_getdate(text.c_str(), nullptr);
  return time < 0 ? std::nullopt : std::optional(absl::FromTimeT(time));
}

}  // namespace

absl::StatusOr<std::shared_ptr<HttpTry>> NewTry(HttpRequest request, const Redirect& target) {
  auto attempt = std::make_shared<HttpTry>();
  WL_ASSIGN_OR_RETURN(attempt->origin, UrlOrigin(request.url));
  attempt->limit = target.url.empty() ? LimitOf(request) : target.limit;
  if (!target.url.empty()) {
    WL_ASSIGN_OR_RETURN(std::string origin, UrlOrigin(target.url));
    if (origin != attempt->origin) {
      request.headers.clear();
      request.body.clear();
      request.signing.reset();
    }
    WL_ASSIGN_OR_RETURN(request.url, RedirectTarget(request.url, target.url));
    attempt->origin = std::move(origin);
  }
  attempt->request = std::move(request);
  return attempt;
}

std::optional<absl::Duration> RetryAfter(const HttpResponse& response, absl::Time today) {
  std::string text = response.Header("retry-after");
  // The Hub uses a RateLimit header instead: "api";r=0;t=55.
  const std::string limit = response.Header("ratelimit");
  if (const size_t at = limit.find(";t=");
      text.empty() && response.status == 429 && at != std::string::npos) {
    text = limit.substr(at + 3, limit.find_first_of(";,", at + 3) - (at + 3));
  }
  if (int64_t seconds = 0; absl::SimpleAtoi(text, &seconds)) return absl::Seconds(seconds);
  const std::optional<absl::Time> date = ParseDate(text);
  if (!date.has_value()) return std::nullopt;
  return *date - ParseDate(response.Header("date")).value_or(today);
}

std::optional<std::string> TransientAnswer(const HttpRequest& request,
                                           const HttpResponse& response) {
  const bool has_code = response.status >= 400 && request.transient_code != nullptr;
  const std::string code = has_code ? request.transient_code(response) : "";
  if (code.empty() && !MayPass(response.status)) return std::nullopt;
  return absl::StrCat("HTTP ", response.status, code.empty() ? "" : ", ", code);
}

absl::StatusOr<RetryState::Step> RetryState::After(const HttpTry& attempt) {
  const HttpResponse& response = attempt.response;
  const bool one_try = attempt.request.probe.has_value();
  if (attempt.fault != HttpFault::kNone) {
    if (attempt.fault == HttpFault::kPermanent || one_try) return attempt.error;
    return AfterFailure(attempt, attempt.error.message());
  }
  if (const auto answer = TransientAnswer(attempt.request, response); answer && !one_try) {
    return AfterFailure(attempt, absl::StrCat(attempt.origin, " answers ", *answer));
  }
  if (!IsRedirect(response.status) || !attempt.request.follow_redirects ||
      !response.headers.contains("location")) {
    redirects_ = 0;
    return Step{};
  }
  if (++redirects_ > kMaxRedirects) {
    return absl::FailedPreconditionError(
        absl::StrCat("the server redirects more than ", kMaxRedirects, " times in a row"));
  }
  WL_ASSIGN_OR_RETURN(std::string url,
                      RedirectTarget(attempt.request.url, response.Header("location")));
  WL_ASSIGN_OR_RETURN(Redirect target, AdmitRedirect(attempt, std::move(url)));
  return Step{.kind = Step::kRedirect, .target = std::move(target)};
}

absl::StatusOr<RetryState::Step> RetryState::AfterFailure(const HttpTry& attempt,
                                                          std::string_view cause) {
  redirects_ = 0;
  if (failures_++ == 0) failing_since_ = attempt.started;
  const bool unreachable = attempt.fault == HttpFault::kUnreachable;
  if (++failures_in_all_ >= kMaxFailuresInAll ||
      failures_ >= (unreachable ? kMaxUnreachable : kMaxFailures) ||
      attempt.ended - failing_since_ >= (unreachable ? kUnreachableTimeout : kTimeout)) {
    const std::string& advice = attempt.request.advice_if_limited;
    const bool advise = attempt.response.status == 429 && !advice.empty();
    return absl::UnavailableError(absl::StrCat(cause, "; gave up after ",
                                               Count(failures_in_all_, "attempt"),
                                               advise ? "; " + advice : ""));
  }
  const absl::Duration most = std::min(kFirstWait * (1 << (failures_ - 1)), kLongestWait);
  const absl::Duration backoff = most * std::uniform_real_distribution(0.5, 1.0)(jitter_);
  const absl::Duration asked =
      std::clamp(RetryAfter(attempt.response, absl::Now()).value_or(absl::ZeroDuration()),
                 absl::ZeroDuration(), kLongestRetryAfter);
  failing_since_ += asked;  // A Retry-After wait does not count towards the timeout.
  ++Totals().request_retries;
  if (asked > absl::ZeroDuration()) NoteServerWait(asked + backoff);
  // The backoff is added, so that clients that were told the same time do not all return at once.
  return Step{.kind = Step::kRetry, .wait = asked + backoff};
}

uint32_t JitterSeed() { return absl::HashOf(absl::GetCurrentTimeNanos(), getpid()); }

}  // namespace weightlift
