// Credentials that are kept fresh for as long as the process lives.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace weightlift {

// The base of all credentials: where they came from, and when they expire.
struct Credential {
  // For messages: "the keys of the profile 'dev'". Empty if none were found.
  std::string origin;
  // If none were found: where else they were looked for in vain, or empty.
  std::string remark;
  // Whether none were found only because a metadata service was silent or busy.
  bool unanswered = false;
  absl::Time expires = absl::InfiniteFuture();

  bool anonymous() const { return origin.empty(); }
  bool temporary() const { return expires != absl::InfiniteFuture(); }
};

// A cache of one T, a Credential, that renews it before it expires. However many threads need a new
// one, one obtains it for them all. Thread-safe.
template <typename T>
class Renewing {
 public:
  using Held = std::shared_ptr<const T>;

  static constexpr absl::Duration kMargin = absl::Minutes(5);
  // What never expires is looked up again all the same, as its file may have been replaced.
  static constexpr absl::Duration kLookAgain = absl::Minutes(5);
  // The least time between early renewals that fail, and between renewals for refusals.
  static constexpr absl::Duration kPause = absl::Seconds(10);

  explicit Renewing(std::function<absl::StatusOr<T>()> obtain,
                    std::function<absl::Time()> now = absl::Now)
      : obtain_(std::move(obtain)), now_(std::move(now)) {}

  // The current credentials, renewed ahead of their expiry. Until they expire, a failure to do so
  // is no error.
  absl::StatusOr<Held> Get() {
    std::unique_lock lock(mutex_);
    if (held_ != nullptr && now_() < renew_at_) return held_;
    if (busy_ && IsValid()) return held_;
    absl::Status status = Renew(lock);
    if (status.ok() || IsValid()) return held_;
    return status;
  }

  // Renews the credentials after a server refused `stale`. Null stands for whichever were given out
  // lately: all requests in flight are refused together, and only the first of them causes a
  // renewal.
  absl::StatusOr<Held> Replace(const Held& stale) {
    std::unique_lock lock(mutex_);
    const bool done = stale == nullptr ? now_() < replaced_at_ + kPause : stale != held_;
    if (done && !busy_) return held_;
    if (absl::Status status = Renew(lock); !status.ok()) return status;
    if (stale == nullptr) replaced_at_ = now_();
    return held_;
  }

  // Not null once Get has succeeded.
  Held latest() {
    const std::scoped_lock lock(mutex_);
    return held_;
  }

 private:
  bool IsValid() const { return held_ != nullptr && now_() < held_->expires; }

  // Obtains new credentials, or waits for the renewal under way and shares its outcome.
  absl::Status Renew(std::unique_lock<std::mutex>& lock) {
    if (busy_) {
      finished_.wait(lock, [&] { return !busy_; });
      return outcome_;
    }
    busy_ = true;
    lock.unlock();
    absl::StatusOr<T> fresh = obtain_();
    lock.lock();
    busy_ = false;
    finished_.notify_all();
    outcome_ = fresh.status();
    // A metadata service that misses one call must not turn a worker anonymous.
    if (!fresh.ok() || (fresh->anonymous() && IsValid() && held_->temporary())) {
      if (held_ != nullptr) renew_at_ = std::min(now_() + kPause, held_->expires);
      return outcome_;
    }
    held_ = std::make_shared<const T>(*std::move(fresh));
    const absl::Duration life = held_->expires - now_();
    // With a wrong clock all credentials seem to have expired, which must not cost a renewal a
    // request.
    renew_at_ =
        now_() +
        (held_->temporary() ? std::max({life - kMargin, life / 2, absl::Seconds(1)}) : kLookAgain);
    return outcome_;
  }

  const std::function<absl::StatusOr<T>()> obtain_;
  const std::function<absl::Time()> now_;
  std::mutex mutex_;
  std::condition_variable finished_;
  bool busy_ = false;
  absl::Status outcome_;
  Held held_;
  absl::Time renew_at_;
  absl::Time replaced_at_ = absl::InfinitePast();
};

}  // namespace weightlift
