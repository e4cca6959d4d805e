#pragma once

#include <functional>
#include <string_view>

#include "absl/status/status.h"
#include "coordinator/load/load.h"
#include "monitor/monitor.h"
#include "transport/grpc/endpoint.h"

namespace weightlift {

// The settings and hooks of RunCoordinatorServer.
struct ServerOptions {
  Endpoint endpoint;
  Timeouts timeouts;
  // Called from any thread.
  std::function<void(std::string_view)> log;
  // Returns when the server is to shut down.
  std::function<void()> await_stop;
  // May be null.
  Monitor* monitor = nullptr;
};

// Serves the API and the workers over gRPC. Once told to stop, it refuses new loads, lets the
// running ones end, and returns.
absl::Status RunCoordinatorServer(const ServerOptions& options);

}  // namespace weightlift
