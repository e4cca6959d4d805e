#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "monitor/monitor.h"
#include "transport/grpc/endpoint.h"
#include "weightlift/internal/one_shot.pb.h"
#include "weightlift/v1/coordinator.pb.h"

namespace weightlift {

// The coordinator within host 0 of a one-shot job. It serves only the job's hosts, and has no API
// by which a caller could ask for another load or end this one.
class OneShotServer {
 public:
  struct Options {
    Endpoint endpoint;
    // Lists its workers, one for each index.
    v1::LoadRequest request;
    internal::HeartbeatRequest host_zero;
    absl::Duration stall_timeout;
    // Called from any thread.
    std::function<void(std::string_view)> warn;
    // May be null.
    Monitor* monitor = nullptr;
  };

  struct Observer {
    std::function<void(const v1::LoadEvent&)> on_event;
    // The events so far are void.
    std::function<void(const absl::Status& why)> on_retry;
  };

  static absl::StatusOr<std::unique_ptr<OneShotServer>> Start(Options options);

  virtual ~OneShotServer() = default;

  // Takes the load to its end, and from then on tells that to each host that attends. It starts
  // over if a host is lost where no replacement can step in. It loads nothing, and sends no READY
  // event, if a host says that a predecessor of this server has succeeded. After `stop` the hosts
  // are told nothing, so that they wait for a successor. Called once.
  virtual void Conduct(const Observer& observer, const std::stop_token& stop) = 0;

  virtual bool HasConcluded() = 0;

  // Whether a host has yet to learn the outcome. Those that seem gone count only with `absent_too`.
  virtual bool HasUninformed(bool absent_too) = 0;
};

}  // namespace weightlift
