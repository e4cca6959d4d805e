#pragma once

#include <memory>
#include <stop_token>
#include <vector>

#include "absl/status/statusor.h"
#include "base/waker.h"
#include "transport/grpc/endpoint.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

using Commands = std::vector<std::shared_ptr<const internal::Command>>;

// A worker's end of one gRPC connection to its coordinator. The first command on it is an empty
// one, which says that the worker is registered.
class CoordinatorStream {
 public:
  // The errors are those of Dial. `waker` is woken by each command and by the end of the stream,
  // and outlives it. `stop` ends the stream.
  static absl::StatusOr<std::unique_ptr<CoordinatorStream>> Open(const Endpoint& coordinator,
                                                                 const Waker& waker,
                                                                 const std::stop_token& stop = {});

  virtual ~CoordinatorStream() = default;

  // Waits while the coordinator does not read. If it fails, the stream has ended.
  virtual void Send(const internal::WorkerMessage& message) = 0;

  // Takes the commands that have come, from any thread. False once the stream has ended. What came
  // before is then void: a coordinator that has restarted assumes that no command of its
  // predecessor is still to come.
  virtual bool Receive(Commands& commands) = 0;

  // Ends the stream if it is still open, and returns why it has ended. The last call of the thread
  // that sends.
  virtual absl::Status Close() = 0;
};

}  // namespace weightlift
