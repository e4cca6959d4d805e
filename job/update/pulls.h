#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "job/update/mirror.h"
#include "transport/tcp/thread_group.h"

namespace weightlift {

// The connections on which a mirror gets what it lacks from one source. Destruction ends them.
class Pulls {
 public:
  // From a relay or, if that is empty, from the publisher's ranks. The references outlive it.
  Pulls(Mirror& mirror, uint64_t version, std::string relay, std::atomic<uint64_t>& received);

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

  void Work(const std::stop_token& stop);
  absl::Status Run(const Task& task, const std::stop_token& stop);
  absl::Status Overflow(uint32_t index) const;

  Mirror& mirror_;
  const std::string relay_;
  std::atomic<uint64_t>& received_;

  std::mutex mutex_;
  std::condition_variable_any ended_;
  std::deque<Task> waiting_;
  size_t unfinished_ = 0;
  absl::Status error_;
  ThreadGroup threads_;  // Last: they use the above.
};

}  // namespace weightlift
