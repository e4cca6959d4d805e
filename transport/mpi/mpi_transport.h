// The transport between the ranks of mpirun. Payloads go from one port's memory into another's by
// non-blocking calls, so Open MPI picks the way: RDMA or TCP. Ranks on one machine read each
// other's memory instead, which saves the copy that MPI would make.
#pragma once

#include <memory>

#include "absl/time/time.h"
#include "base/waker.h"
#include "transport/mpi/group.h"
#include "transport/transport.h"

namespace weightlift {

// The progress loop of the MPI transport, which makes all of its MPI calls. Only the thread that
// joined the group may use it.
class MpiPump {
 public:
  // All ranks call it. Null for a process that is alone.
  static std::unique_ptr<MpiPump> Join(const Group& group);

  // All ranks destroy theirs before they leave the group, and each waits for the others. What is
  // still on its way is dropped, and fails at its sender only when that rank gets here. Later sends
  // fail at once.
  virtual ~MpiPump() = default;

  // Call it once. The result may outlive the pump.
  virtual std::unique_ptr<Transport> NewTransport() = 0;

  // Like `waker.Wait(timeout)`. Messages move only during this call.
  virtual void Wait(const Waker& waker, absl::Duration timeout) = 0;
};

}  // namespace weightlift
