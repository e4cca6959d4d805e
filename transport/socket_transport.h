// The service's transport: shared memory between neighbours, and gRPC between all others.
// Neighbours have the same kernel, network namespace and user.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "transport/grpc/endpoint.h"
#include "transport/transport.h"

namespace weightlift {

struct SocketTransportOptions {
  // A host on the peers' network, such as the coordinator. Nothing is sent to it: the IP by which
  // it is reached is the default for the next two. The transport has no address until that is
  // known.
  NetworkAddress landmark = {.host = "127.0.0.1"};
  // By default on a free port.
  std::optional<NetworkAddress> listen;
  // What peers are told to dial, where that differs. Port 0 stands for the listening port. Such a
  // transport has no neighbours.
  std::optional<NetworkAddress> advertise;
  // With a key of its own making, which its address pins. Peers must agree on this.
  bool tls = false;
  bool shared_memory = true;
  // Told, from any thread, why peers cannot reach it yet. May be empty.
  std::function<void(std::string_view)> log;
};

// Its address holds the token that admits senders, so it must not be shown. Fails if it cannot
// listen where `listen` says.
absl::StatusOr<std::unique_ptr<Transport>> NewSocketTransport(SocketTransportOptions options);

}  // namespace weightlift
