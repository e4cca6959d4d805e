#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/time/time.h"
#include "loader/storage/http/http_try.h"
#include "loader/storage/http/object_store.h"

namespace weightlift {

// An open remote object and its cached redirect target. All range requests share the target,
// because servers that redirect also rate-limit. Only a "scout", a request with no Range, may
// discover it: the Hub signs its redirects for the range that was asked for. Thread-safe.
class OpenObject {
 public:
  OpenObject(std::string address, std::shared_ptr<const RemoteObject> object)
      : address_(std::move(address)), object_(std::move(object)) {}

  const std::string& address() const { return address_; }
  const RemoteObject& object() const { return *object_; }
  const std::shared_ptr<const HttpSettings>& settings() const { return settings_; }

  // Where to send a request, and whether it is the scout that discovers the redirect target.
  struct Way {
    Redirect target;
    bool scout = false;
  };

  // How to send the next request. Nothing while a scout is in flight.
  std::optional<Way> NextWay(absl::Time now) {
    const std::scoped_lock lock(mutex_);
    if (!redirects_ || !scouting_) return Way{.target = target_};
    if (now < scouted_until_) return std::nullopt;
    scouted_until_ = now + kScoutTimeout;
    return Way{.target = target_, .scout = true};
  }

  void ScoutRedirected(const Redirect& from, const Redirect& to) {
    const std::scoped_lock lock(mutex_);
    if (target_.url != from.url) return;
    target_ = to;
    redirects_ = false;
  }

  // If the scout was `served` where it was sent, there is no target to find.
  void ScoutEnded(bool served) {
    const std::scoped_lock lock(mutex_);
    scouted_until_ = absl::InfinitePast();
    scouting_ &= !served;
  }

  void RangeRedirected(const Redirect& from) {
    const std::scoped_lock lock(mutex_);
    redirects_ |= target_.url == from.url;
  }

  // Drops the cached `target`, unless it has been renewed already.
  void Forget(const Redirect& target) {
    const std::scoped_lock lock(mutex_);
    if (target.url.empty() || target_.url != target.url) return;
    target_ = {};
    redirects_ = true;
  }

  // From now on each request follows redirects of its own.
  void StopSharing() {
    const std::scoped_lock lock(mutex_);
    target_ = {};
    scouting_ = false;
  }

 private:
  static constexpr absl::Duration kScoutTimeout = absl::Seconds(1);

  const std::string address_;
  const std::shared_ptr<const RemoteObject> object_;
  const std::shared_ptr<const HttpSettings> settings_ =
      std::make_shared<const HttpSettings>(HttpSettings::FromEnvironment());
  std::mutex mutex_;
  Redirect target_;
  // Whether a request to `target_` is expected to be redirected.
  bool redirects_ = object_->facts().redirects;
  bool scouting_ = true;
  absl::Time scouted_until_ = absl::InfinitePast();
};

}  // namespace weightlift
