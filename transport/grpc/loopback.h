// Connects to a server on this machine, if it belongs to this process's user or to root.
#pragma once

#include <stop_token>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/descriptor.h"
#include "transport/grpc/endpoint.h"

namespace weightlift {

// A non-blocking socket on which nothing has been sent, or no valid one if `address` does not
// resolve to loopback. PERMISSION_DENIED if the server is another user's. UNAVAILABLE if there is
// none, or if it does not accept within `timeout`. CANCELLED after `stop`.
absl::StatusOr<Descriptor> ConnectIfLoopback(const NetworkAddress& address, absl::Duration timeout,
                                             const std::stop_token& stop);

}  // namespace weightlift
