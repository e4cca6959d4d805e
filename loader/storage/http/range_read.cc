#include "loader/storage/http/range_read.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "base/totals.h"
#include "loader/storage/http/http_pool.h"
#include "loader/storage/http/range_check.h"

namespace weightlift {

// The destination of a RangeRead, filled front to back by whichever try is ahead. Thread-safe.
class RangeMemory {
 public:
  RangeMemory(uint64_t offset, std::vector<std::span<std::byte>> spans)
      : spans_(std::move(spans)), position_(offset), end_(offset) {
    for (const std::span<std::byte> span : spans_) end_ += span.size();
  }

  // Offsets in the object: the first byte that is missing, and the end.
  uint64_t position() const { return position_; }
  uint64_t end() const { return end_; }
  uint64_t duplicates() const { return duplicates_; }

  // `at` is not beyond position(), and the bytes end by end().
  void Write(uint64_t at, std::string_view bytes) {
    const std::scoped_lock lock(mutex_);
    const uint64_t known = std::min<uint64_t>(position_ - at, bytes.size());
    if (known > 0) duplicates_ += known;
    bytes.remove_prefix(known);
    while (!bytes.empty() && next_ < spans_.size()) {
      std::span<std::byte>& span = spans_[next_];
      const size_t count = std::min(span.size(), bytes.size());
      std::memcpy(span.data(), bytes.data(), count);
      bytes.remove_prefix(count);
      span = span.subspan(count);
      if (span.empty()) ++next_;
      position_ += count;
    }
  }

  // After this, no write is under way or will follow.
  void Close() {
    const std::scoped_lock lock(mutex_);
    spans_.clear();
  }

 private:
  std::mutex mutex_;
  std::vector<std::span<std::byte>> spans_;
  size_t next_ = 0;
  std::atomic<uint64_t> position_;
  uint64_t end_;
  std::atomic<uint64_t> duplicates_ = 0;
};

namespace {

// Each refusal renews a redirect or the credentials. Both may have expired, and one again while it
// queued.
constexpr int kMaxRefusals = 3;
// After this many refusals a renewed target has been refused too, so it is not one that can be
// shared.
constexpr int kRefusalsOfShared = 2;
// After this many failures a redirect's target is in doubt.
constexpr int kFailuresAtTarget = 3;
constexpr absl::Duration kHedgeCheck = absl::Milliseconds(100);
constexpr absl::Duration kScoutCheck = absl::Milliseconds(5);

// A BodySink that checks one try's response and writes its body to a RangeMemory.
class RangeSink final : public BodySink {
 public:
  RangeSink(std::shared_ptr<RangeMemory> memory, RemoteObject::Facts facts, uint64_t from)
      : memory_(std::move(memory)), facts_(std::move(facts)), at_(from) {}

  absl::Status Begin(const HttpResponse& head) override {
    WL_ASSIGN_OR_RETURN(end_, CheckRangeResponse(head, facts_, at_, memory_->end()));
    return absl::OkStatus();
  }

  absl::Status Write(std::string_view bytes) override {
    if (bytes.size() > end_ - at_) {
      return absl::DataLossError("the server sent more bytes than those asked for");
    }
    memory_->Write(at_, bytes);
    at_ += bytes.size();
    return absl::OkStatus();
  }

 private:
  const std::shared_ptr<RangeMemory> memory_;
  const RemoteObject::Facts facts_;
  uint64_t at_;
  uint64_t end_ = 0;
};

}  // namespace

RangeRead::RangeRead(const RangeContext& context, OpenObject& open, uint64_t offset,
                     std::vector<std::span<std::byte>> into)
    : context_(context),
      open_(open),
      memory_(std::make_shared<RangeMemory>(offset, std::move(into))) {}

RangeRead::~RangeRead() {
  memory_->Close();
  for (const Runner& runner : runners_) {
    if (runner.attempt != nullptr) CancelTry(*runner.attempt);
  }
  if (hedged_bytes_ > 0) {
    context_.pacer->Refund(hedged_bytes_ - std::min(hedged_bytes_, memory_->duplicates()));
  }
}

absl::StatusOr<bool> RangeRead::Advance(absl::Time now, absl::Time& wake) {
  ConsiderHedge(now);
  for (auto next = runners_.begin(); next != runners_.end() && !done_;) {
    const auto runner = next++;
    const absl::Status status = Step(*runner, now);
    if (absl::IsUnavailable(status) && runners_.size() > 1) {
      runners_.erase(runner);  // The other may yet succeed.
      continue;
    }
    WL_RETURN_IF_ERROR(status);
    wake = std::min(wake, runner->attempt != nullptr ? now + kHedgeCheck : runner->due);
  }
  return done_;
}

absl::Status RangeRead::Step(Runner& runner, absl::Time now) {
  if (runner.attempt != nullptr && runner.attempt->finished) {
    const std::shared_ptr<HttpTry> attempt = std::move(runner.attempt);
    WL_RETURN_IF_ERROR(runner.way.scout ? ConcludeScout(runner, *attempt)
                                        : Conclude(runner, *attempt));
  }
  if (done_ || runner.attempt != nullptr || now < runner.due) return absl::OkStatus();
  if (std::optional<OpenObject::Way> way = open_.NextWay(now)) {
    // If the other runner has just brought the last byte, its try is still to be judged.
    runner.from = std::min(memory_->position(), memory_->end() - 1);
    return Send(runner, *std::move(way));
  }
  runner.due = now + kScoutCheck;
  return absl::OkStatus();
}

absl::Status RangeRead::Send(Runner& runner, OpenObject::Way way) {
  WL_ASSIGN_OR_RETURN(HttpRequest request,
                      open_.object().NewGet(std::exchange(runner.credentials_refused, false)));
  if (way.scout) {
    request.max_body_bytes = 0;
    request.cut_body = true;
  } else {
    request.range = absl::StrCat(runner.from, "-", memory_->end() - 1);
  }
  absl::StatusOr<std::shared_ptr<HttpTry>> attempt = NewTry(std::move(request), way.target);
  WL_RETURN_IF_ERROR(Named(attempt.status()));
  runner.way = std::move(way);
  runner.attempt = *std::move(attempt);
  runner.attempt->settings = open_.settings();
  runner.attempt->notification = context_.notification;
  if (!runner.way.scout) {
    runner.attempt->sink =
        std::make_unique<RangeSink>(memory_, open_.object().facts(), runner.from);
  }
  StartTry(runner.attempt, /*urgent=*/runner.way.scout || std::exchange(has_queued_, true));
  return absl::OkStatus();
}

absl::Status RangeRead::Conclude(Runner& runner, const HttpTry& attempt) {
  const bool success = attempt.response.status / 100 == 2;
  if (success && attempt.fault != HttpFault::kPermanent && memory_->position() == memory_->end()) {
    context_.pacer->Record(memory_->end() - runner.from, attempt.ended - attempt.started);
    done_ = true;
    return absl::OkStatus();
  }
  const bool progressed = success && memory_->position() > runner.from;
  if (progressed) {
    runner.retry.Progressed();
    runner.refusals = 0;
  }
  absl::StatusOr<RetryState::Step> step = runner.retry.After(attempt);
  if (step.ok() && step->kind == RetryState::Step::kAnswered) {
    if (!success) return HandleRefusal(runner, attempt.response);
    // A server may send less than it was asked for, if it says so.
    const std::optional<ContentRange> sent =
        ParseContentRange(attempt.response.Header("content-range"));
    if (progressed && sent.has_value() && sent->end <= memory_->position()) return absl::OkStatus();
    step = runner.retry.AfterFailure(attempt, "the response was cut short");
  }
  WL_RETURN_IF_ERROR(Named(step.status()));
  if (step->kind == RetryState::Step::kRedirect) {
    open_.RangeRedirected(runner.way.target);
    // The target may be signed for this very range, so it stays whatever a hedge has brought since.
    return Send(runner, {.target = std::move(step->target)});
  }
  AwaitRetry(runner, attempt.ended + step->wait);
  return absl::OkStatus();
}

absl::Status RangeRead::ConcludeScout(Runner& runner, const HttpTry& attempt) {
  const bool served = attempt.response.status / 100 == 2;
  const absl::StatusOr<RetryState::Step> step =
      served ? RetryState::Step{} : runner.retry.After(attempt);
  if (step.ok() && step->kind == RetryState::Step::kRedirect) {
    open_.ScoutRedirected(runner.way.target, step->target);
  }
  open_.ScoutEnded(served);
  WL_RETURN_IF_ERROR(Named(step.status()));
  if (step->kind == RetryState::Step::kRetry) AwaitRetry(runner, attempt.ended + step->wait);
  const bool refused = !served && step->kind == RetryState::Step::kAnswered;
  return refused ? HandleRefusal(runner, attempt.response) : absl::OkStatus();
}

void RangeRead::AwaitRetry(Runner& runner, absl::Time due) {
  if (runner.retry.failures() >= kFailuresAtTarget) open_.Forget(runner.way.target);
  runner.due = due;
}

absl::Status RangeRead::HandleRefusal(Runner& runner, const HttpResponse& response) {
  const int status = response.status;
  const bool denied = status == 400 || status == 401 || status == 403;
  const bool gone = status == 404 || status == 410;
  const bool redirected = !runner.way.target.url.empty();
  if ((denied || (gone && redirected)) && runner.refusals++ < kMaxRefusals) {
    open_.Forget(runner.way.target);
    if ((redirected || runner.way.scout) && runner.refusals >= kRefusalsOfShared)
      open_.StopSharing();
    // A target on the object's own origin got the credentials, so they are in doubt as well.
    runner.credentials_refused = denied && (!redirected || runner.refusals > 1);
    ++Totals().request_retries;
    return absl::OkStatus();
  }
  const std::string evidence = absl::StrCat("HTTP ", status);
  if (gone) return Named(ObjectChangedError("removed", evidence));
  if (status == 412 || status == 416) return Named(ObjectChangedError("replaced", evidence));
  const absl::Status explained = open_.object().Explain(response);
  return explained.ok() ? Named(absl::UnavailableError(evidence)) : explained;
}

void RangeRead::ConsiderHedge(absl::Time now) {
  const Runner& first = runners_.front();
  if (hedged_bytes_ > 0 || first.attempt == nullptr || !first.attempt->running ||
      first.attempt->finished) {
    return;
  }
  const uint64_t left = memory_->end() - memory_->position();
  if (left == 0 ||
      !context_.pacer->TakeHedge(memory_->end() - first.from, left, now - first.attempt->started)) {
    return;
  }
  hedged_bytes_ = left;
  runners_.emplace_back();
}

absl::Status RangeRead::Named(const absl::Status& status) const {
  if (status.ok()) return status;
  return Annotate(status, absl::StrCat("cannot read ", Printable(open_.address())));
}

}  // namespace weightlift
