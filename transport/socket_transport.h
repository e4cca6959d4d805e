// The service's transport: shared memory between local peers, and TCP between all others.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "transport/grpc/endpoint.h"
#include "transport/transport.h"

namespace weightlift {

// Where a worker listens for peers, what it advertises, and which links it offers.
struct SocketTransportOptions {
  // A host on the peers' network, such as the coordinator. Nothing is sent to it: the IP by which
  // it is reached is the default for the next two. The transport has no address until that is
  // known.
  NetworkAddress landmark = {.host = "127.0.0.1"};
  // By default on a free port.
  std::optional<NetworkAddress> listen;
  // What peers are told to dial, where that differs. Port 0 stands for the listening port. Such a
  // transport has no local peers.
  std::optional<NetworkAddress> advertise;
  // TLS with a self-signed certificate, which the address pins. Peers must agree on this.
  bool tls = false;
  bool shared_memory = true;
  // Called, from any thread, with why peers cannot reach this worker yet. May be empty.
  std::function<void(std::string_view)> log;
};

// The transport's address holds the token that admits senders, so it must not be shown. Fails if it
// cannot listen where `listen` says.
absl::StatusOr<std::unique_ptr<Transport>> NewSocketTransport(SocketTransportOptions options);

}  // namespace weightlift
