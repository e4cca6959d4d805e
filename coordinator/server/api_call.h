// Calls of the coordinator's API, which wait without a thread.
#pragma once

#include <grpcpp/grpcpp.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/clock.h"
#include "base/units.h"
#include "coordinator/server/coordinator_runtime.h"
#include "transport/grpc/connection.h"

namespace weightlift {

// The bytes of all replies that clients have yet to take, and how long one may stay so.
class UnreadReplies {
 public:
  void Add(int64_t bytes) { bytes_ += bytes; }
  absl::Duration patience() const {
    return bytes_ > kBudget ? absl::Seconds(5) : absl::Minutes(10);
  }

 private:
  static constexpr int64_t kBudget = 64 * kMiB;

  std::atomic<int64_t> bytes_ = 0;
};

// One call, over one of gRPC's reactors. The runtime steps it until gRPC has finished with it, and
// it is cancelled if its client stops reading.
template <typename Reactor>
class ApiCall : public Reactor {
 public:
  // Makes a `Call` and starts it, or ends it at once with `admitted`. The references outlive it.
  template <typename Call, typename... Arguments>
  static Reactor* Start(CoordinatorRuntime& runtime, const absl::Status& admitted,
                        Arguments&&... arguments) {
    const auto call = std::make_shared<Call>(std::forward<Arguments>(arguments)...);
    call->self_ = call;
    if (admitted.ok()) {
      runtime.Follow(std::bind_front(&ApiCall::Turn, call));
    } else {
      const std::scoped_lock lock(call->mutex_);
      call->End(admitted);
    }
    return call.get();
  }

  ApiCall(grpc::CallbackServerContext& context, UnreadReplies& unread)
      : context_(context), unread_(unread) {}

  void OnDone() final {
    std::shared_ptr<ApiCall> self;
    const std::scoped_lock lock(mutex_);
    NoteUnread(0);
    self.swap(self_);
  }

 protected:
  // The rest is called, or to be called, with the call's lock held.

  // Called under the runtime's lock too, while no reply is on its way.
  virtual void Step(Coordinator& coordinator, absl::Time now) = 0;

  bool IsGone() const { return context_.IsCancelled(); }
  void NoteUnread(size_t bytes) {
    unread_.Add(static_cast<int64_t>(bytes) -
                static_cast<int64_t>(std::exchange(unread_bytes_, bytes)));
    unread_since_ = bytes > 0 ? std::optional(SteadyNow()) : std::nullopt;
  }
  void End(const absl::Status& status) {
    ended_ = true;
    this->Finish(ToGrpc(status));
  }

  std::mutex mutex_;

 private:
  bool Turn(Coordinator& coordinator, absl::Time now) {
    const std::scoped_lock lock(mutex_);
    if (self_ == nullptr) return false;
    if (unread_since_.has_value()) {
      if (now - *unread_since_ > unread_.patience()) context_.TryCancel();
    } else if (!ended_) {
      Step(coordinator, now);
    }
    return true;
  }

  grpc::CallbackServerContext& context_;
  UnreadReplies& unread_;
  std::shared_ptr<ApiCall> self_;  // Until gRPC has finished with it.
  size_t unread_bytes_ = 0;
  std::optional<absl::Time> unread_since_;
  bool ended_ = false;
};

}  // namespace weightlift
