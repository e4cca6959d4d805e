// gRPC set up for a client's Endpoint, and what clients and servers share.
#pragma once

#include <grpcpp/grpcpp.h>

#include <memory>
#include <stop_token>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "transport/grpc/endpoint.h"

namespace weightlift {

// The keepalive interval of both ends. A peer that has gone silent is noticed after about twice
// this.
inline constexpr int kKeepAliveMs = 10'000;
inline constexpr const char* kAnsweredTrailer = "weightlift-answered";

// A channel of its own, so that a new one connects at once whatever became of earlier ones. Dial
// again after a call on it has failed.
//
// With no TLS, token or `insecure`, a server on loopback must be of this process's user or root's.
// That is checked before anything is sent, with the errors of ConnectIfLoopback.
absl::StatusOr<std::shared_ptr<grpc::Channel>> Dial(const Endpoint& endpoint,
                                                    const std::stop_token& stop = {},
                                                    absl::Duration timeout = absl::Seconds(20));

// The context for one call, with the token if there is one.
std::unique_ptr<grpc::ClientContext> NewCall(const Endpoint& endpoint);

// Whether the status of a call that has ended is the server's, and not gRPC's own.
bool WasAnswered(const grpc::ClientContext& call);

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace weightlift
