#pragma once

#include <memory>
#include <stop_token>
#include <utility>

#include "absl/status/statusor.h"
#include "transport/grpc/endpoint.h"
#include "weightlift/internal/one_shot.pb.h"

namespace grpc {
class Channel;
}  // namespace grpc

namespace weightlift {

// Calls host 0 of a one-shot job, as one_shot.proto describes. For one thread.
class OneShotClient {
 public:
  explicit OneShotClient(Endpoint endpoint) : endpoint_(std::move(endpoint)) {}

  // Takes a few seconds at most. UNAVAILABLE stands for whatever may pass, and for `stop`. The call
  // after any error looks the name up anew.
  absl::StatusOr<internal::HeartbeatResponse> Heartbeat(const internal::HeartbeatRequest& heartbeat,
                                                        const std::stop_token& stop);

 private:
  Endpoint endpoint_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace weightlift
