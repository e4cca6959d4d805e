// The sending end of a gRPC link.
#pragma once

#include <memory>

#include "transport/grpc/tls_identity.h"
#include "transport/peer_address.h"
#include "transport/port_core.h"

namespace weightlift {

// A link on a connection of its own. With an `identity` it uses TLS, and accepts only the
// certificate that `peer` pins.
std::unique_ptr<PeerLink> NewGrpcLink(std::shared_ptr<PortCore> port, const PeerAddress& peer,
                                      const std::optional<TlsIdentity>& identity);

}  // namespace weightlift
