#pragma once

#include <grpcpp/grpcpp.h>

#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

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

  // Sets the admitted certificates of an endpoint that `pins_clients`. The first call counts.
  void SetClientPins(std::set<std::string> pins);

  // Calls `ready` once Authenticate can tell: at once, or within SetClientPins.
  void WhenReady(std::function<void()> ready) const;

  // UNAUTHENTICATED unless the caller has a client certificate or the token, where either is asked
  // for. Where neither is, PERMISSION_DENIED for any user but this process's and root, unless the
  // endpoint is `insecure`. Call it once for each RPC, whose status it marks for WasAnswered.
  absl::Status Authenticate(grpc::CallbackServerContext& call) const;

 private:
  absl::Status CheckPin(const grpc::CallbackServerContext& call) const;
  absl::Status CheckUser(const grpc::CallbackServerContext& call) const;

  const Endpoint endpoint_;
  int port_ = 0;
  mutable std::mutex mutex_;
  mutable std::vector<std::function<void()>> waiting_;
  std::optional<std::set<std::string>> pins_;
};

}  // namespace weightlift
