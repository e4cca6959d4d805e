#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <stop_token>
#include <thread>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"

namespace weightlift {

// The threads of some connections. Destruction stops them all and waits for them. Thread-safe.
class ThreadGroup {
 public:
  ~ThreadGroup();

  // Runs `work` on a new thread, where a write to a closed socket raises no signal. The result
  // stops it.
  absl::StatusOr<std::stop_source> Start(absl::AnyInvocable<void(const std::stop_token&)> work);

 private:
  // A thread, and whether it can be joined without waiting.
  struct Member {
    std::atomic<bool> done = false;
    std::jthread thread;
  };

  std::mutex mutex_;
  std::list<Member> members_;
};

}  // namespace weightlift
