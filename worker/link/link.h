#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "base/waker.h"
#include "monitor/monitor.h"
#include "transport/grpc/endpoint.h"
#include "worker/worker.h"

namespace weightlift {

// The settings and hooks of ServeCoordinator.
struct LinkOptions {
  Endpoint coordinator;
  // For every load that the coordinator starts.
  LoadIo io;
  // For the log.
  std::string worker_id;
  std::function<void(std::string_view)> log;
  // Once it returns true, the worker drains.
  std::function<bool()> should_stop;
  // May be null.
  Monitor* monitor = nullptr;
};

// Keeps `worker`, which wakes `waker`, connected to its coordinator over gRPC, through any number
// of restarts and refusals. Returns when it has drained.
void ServeCoordinator(Worker& worker, const Waker& waker, const LinkOptions& options);

}  // namespace weightlift
