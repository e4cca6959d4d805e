#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "job/channel.h"
#include "job/grpc/host_role.h"
#include "monitor/monitor.h"

namespace weightlift {

// The channel of a one-shot job, whose hosts may each restart: see docs/jobs.md. It outlives the
// job, to keep this host's index and, on host 0, to tell restarted hosts the outcome. By then
// nothing from the network reaches the worker. A host 0 that leaves before the outcome tells the
// others nothing, so that they wait for its successor.
class OneShotChannel : public Channel {
 public:
  // All of these outlive the channel.
  struct Options {
    const HostRole& role;
    const Waker& waker;
    // May be null.
    Monitor* monitor = nullptr;
    // Called from any thread.
    std::function<void(std::string_view)> log;
    std::function<void(std::string_view)> warn;
  };

  // From now on host 0 listens. A host calls host 0 from its first Poll on.
  static absl::StatusOr<std::unique_ptr<OneShotChannel>> Open(Options options);

  // On host 0: whether there is an outcome that a host has yet to learn. Those that seem gone count
  // only with `absent_too`.
  virtual bool HasUninformed(bool absent_too) = 0;
};

}  // namespace weightlift
