#pragma once

#include <functional>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "transport/grpc/endpoint.h"
#include "weightlift/v1/coordinator.pb.h"

namespace weightlift {

// A client of the coordinator's API, coordinator.proto. A call that finds the coordinator
// unreachable is tried again for a few seconds.
class CoordinatorClient {
 public:
  explicit CoordinatorClient(Endpoint endpoint) : endpoint_(std::move(endpoint)) {}

  absl::StatusOr<v1::Report> Plan(const v1::PlanRequest& request) const;
  absl::StatusOr<v1::ListResponse> List() const;
  absl::StatusOr<v1::Model> Cancel(const std::string& name) const;
  absl::StatusOr<v1::Model> Unload(const std::string& name) const;

  // It survives a restart of the coordinator. DEADLINE_EXCEEDED after `timeout`.
  absl::StatusOr<v1::Model> Await(const v1::ModelRequest& after, absl::Duration timeout,
                                  const std::stop_token& stop) const;

  // The callbacks that follow a load's stream of events.
  struct Observer {
    std::function<void(const v1::LoadEvent&)> on_event;
    // The stream broke, and will start over when the coordinator is back.
    std::function<void()> on_lost;
  };

  // Starts a load and watches it. It survives a restart of the coordinator, so `request` must have
  // an id. `stop` ends only the watching, with CANCELLED.
  absl::Status Load(const v1::LoadRequest& request, const Observer& observer,
                    const std::stop_token& stop) const;

 private:
  Endpoint endpoint_;
};

}  // namespace weightlift
