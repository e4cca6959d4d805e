#pragma once

#include <grpcpp/grpcpp.h>

#include <condition_variable>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "transport/grpc/endpoint.h"

namespace weightlift {

// A gRPC server's port, and who is admitted there. It outlives the server. Thread-safe.
class ListeningPort {
 public:
  explicit ListeningPort(Endpoint endpoint) : endpoint_(std::move(endpoint)) {}

  void AddTo(grpc::ServerBuilder& builder);

  // The address with the port that was bound, once the server has started.
  NetworkAddress address() const;

  // Sets the admitted certificates of an endpoint that `pins_clients`, where Authenticate waits for
  // this. The first call counts.
  void SetClientPins(std::set<std::string> pins);

  // UNAUTHENTICATED unless the caller has a client certificate or the token, where either is asked
  // for. Where neither is, PERMISSION_DENIED for any user but this process's and root, unless the
  // endpoint is `insecure`. Call it once for each RPC, whose status it marks for WasAnswered.
  absl::Status Authenticate(grpc::ServerContext& call) const;

 private:
  absl::Status CheckPin(const grpc::ServerContext& call) const;
  absl::Status CheckUser(const grpc::ServerContext& call) const;

  const Endpoint endpoint_;
  int port_ = 0;
  mutable std::mutex mutex_;
  mutable std::condition_variable has_pins_;
  std::optional<std::set<std::string>> pins_;
};

}  // namespace weightlift
