#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>

#include "worker/link/coordinator_stream.h"

namespace weightlift {

// The end of a gRPC channel on a host that does not lead: one connection to the leader. A thread of
// its own dials and sends, so that a leader that hangs holds up no caller. For one thread.
class FollowerEnd {
 public:
  // `waker` is woken when Receive has more, and outlives this.
  FollowerEnd(Endpoint leader, const Waker& waker);

  // The first message is a state.
  void Send(const internal::WorkerMessage& message);

  // Takes the commands that have come. Once the connection has ended there are none, and it returns
  // why.
  std::optional<absl::Status> Receive(Commands& commands);

  // Whether Receive has seen the leader accept this worker.
  bool registered() const { return registered_; }

 private:
  absl::Status Serve(const Endpoint& leader, const std::stop_token& stop);

  const Waker& waker_;
  bool registered_ = false;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<internal::WorkerMessage> unsent_;
  std::unique_ptr<CoordinatorStream> stream_;
  bool broken_ = false;
  std::optional<absl::Status> ended_;
  std::jthread thread_;  // Last: it uses all of the above.
};

}  // namespace weightlift
