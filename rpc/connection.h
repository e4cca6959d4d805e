// gRPC set up for an Endpoint, on either side.
#pragma once

#include <grpcpp/grpcpp.h>

#include <memory>

#include "absl/status/status.h"
#include "rpc/endpoint.h"

namespace weightlift {

// A channel of its own, so that a new one connects at once whatever became of earlier ones.
std::shared_ptr<grpc::Channel> Dial(const Endpoint& endpoint);

// For one call, with the token if there is one.
std::unique_ptr<grpc::ClientContext> NewCall(const Endpoint& endpoint);

// `port` receives the one that was bound when the server starts.
void Listen(const Endpoint& endpoint, grpc::ServerBuilder& builder, int& port);

// UNAUTHENTICATED unless the caller has a client certificate or the token, where either is asked
// for.
absl::Status Authenticate(const Endpoint& endpoint, const grpc::ServerContext& call);

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace weightlift
