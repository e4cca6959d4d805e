#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "base/clock.h"
#include "job/update/mirror.h"
#include "transport/tcp/thread_group.h"

namespace weightlift {

// The connections on which a mirror gets what it lacks from one source. Destruction ends them.
//
// Several senders fill the queue of a slow link, where the acknowledgements of what this host
// relays would then wait. So a mirror that is followed begins with one connection, and adds more
// only while they are quick.
class Pulls {
 public:
  // From a relay or, if that is empty, from the publisher's ranks, beginning with `first_rank`. The
  // references outlive it.
  Pulls(Mirror& mirror, uint64_t version, std::string relay, uint32_t first_rank,
        std::atomic<uint64_t>& received);

  // Whether it has more connections than it would begin with now.
  bool crowds_followers() const { return !is_sparing_ && relay_.empty() && mirror_.is_followed(); }
  const std::string& relay() const { return relay_; }

  // Nothing while they go on. OK once every chunk has been sent, though some may have failed their
  // check. Else the first error.
  std::optional<absl::Status> Await(absl::Duration time, const std::stop_token& stop);

 private:
  // What is asked of one address.
  struct Task {
    std::string address;
    internal::UpdateRequest request;
  };

  // With the lock held.
  void AddThreadsUpTo(size_t count);
  void Work(const std::stop_token& stop);
  absl::Status Run(const Task& task, const std::stop_token& stop);
  absl::Status Overflow(uint32_t index) const;

  Mirror& mirror_;
  const std::string relay_;
  std::atomic<uint64_t>& received_;
  const bool is_sparing_ = mirror_.is_followed();
  const absl::Time began_ = SteadyNow();
  const uint64_t bytes_before_ = mirror_.report().bytes();

  std::mutex mutex_;
  std::condition_variable_any ended_;
  std::deque<Task> waiting_;
  size_t unfinished_ = 0;
  size_t started_ = 0;
  bool has_quick_task_ = false;
  absl::Status error_;
  ThreadGroup threads_;  // Last: they use the above.
};

}  // namespace weightlift
