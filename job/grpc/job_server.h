#pragma once

#include <memory>
#include <set>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "transport/grpc/endpoint.h"
#include "weightlift/internal/boxes.pb.h"
#include "weightlift/v1/load.pb.h"

namespace weightlift {

// The coordinator of one load, within a process that takes part in it. It serves only workers.
class JobServer {
 public:
  // With port 0, on a free one.
  static absl::StatusOr<std::unique_ptr<JobServer>> Start(Endpoint endpoint);

  virtual ~JobServer() = default;

  // With the port that it listens on.
  virtual NetworkAddress address() const = 0;

  // If its endpoint `pins_clients`: the pins of the workers, who wait until this is called.
  virtual void Admit(std::set<std::string> pins) = 0;

  // Waits briefly for the request's workers, takes the load to its end, and hangs up on them. A
  // worker that is lost fails it. Called once.
  virtual absl::StatusOr<v1::Report> Conduct(v1::LoadRequest request, internal::Boxes boxes,
                                             const std::stop_token& stop) = 0;
};

}  // namespace weightlift
