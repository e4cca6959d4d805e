#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/time/time.h"
#include "loader/remote/http_try.h"
#include "loader/remote/object_store.h"

namespace weightlift {

// An object that is open, and where its GET was last redirected to. Thread-safe.
class OpenObject {
 public:
  OpenObject(std::string address, std::shared_ptr<const RemoteObject> object)
      : address_(std::move(address)), object_(std::move(object)) {}

  const std::string& address() const { return address_; }
  const RemoteObject& object() const { return *object_; }
  const std::shared_ptr<const HttpSettings>& settings() const { return settings_; }

  // Where to send a request: empty for the object's own address. Nothing while another request is
  // finding that out, since those who redirect also limit how often they are asked.
  std::optional<std::string> Target(absl::Time now) {
    const std::scoped_lock lock(mutex_);
    if (!target_.empty() || !redirects_) return target_;
    if (now < scouted_until_) return std::nullopt;
    scouted_until_ = now + kScoutPatience;
    return "";
  }

  // A request to the object's own address has ended. If it was `served` there, so will all be.
  void Scouted(bool served) {
    const std::scoped_lock lock(mutex_);
    scouted_until_ = absl::InfinitePast();
    redirects_ &= !served;
  }

  void Remember(const std::string& target) {
    const std::scoped_lock lock(mutex_);
    target_ = target;
    redirects_ = true;
    scouted_until_ = absl::InfinitePast();
  }

  // Unless it has been renewed already.
  void Forget(const std::string& target) {
    const std::scoped_lock lock(mutex_);
    if (target_ == target) target_.clear();
  }

 private:
  static constexpr absl::Duration kScoutPatience = absl::Seconds(1);

  const std::string address_;
  const std::shared_ptr<const RemoteObject> object_;
  const std::shared_ptr<const HttpSettings> settings_ =
      std::make_shared<const HttpSettings>(HttpSettings::FromEnvironment());
  std::mutex mutex_;
  std::string target_ = object_->facts().target;
  bool redirects_ = object_->facts().redirects || !target_.empty();
  absl::Time scouted_until_ = absl::InfinitePast();
};

}  // namespace weightlift
