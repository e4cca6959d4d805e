// The sending end of a TCP link.
#pragma once

#include <memory>

#include "transport/peer_address.h"
#include "transport/port_core.h"
#include "transport/tcp/tcp_stream.h"
#include "transport/tcp/thread_group.h"

namespace weightlift {

// A link on connections of its own, each with one of `threads`, which outlive it. It opens another,
// up to the port's limit, whenever a message would have to wait for all that it has. With `tls` it
// accepts only the certificate that `peer` pins. `peer.network` is well formed.
std::unique_ptr<PeerLink> NewTcpLink(std::shared_ptr<PortCore> port, PeerAddress peer,
                                     TlsContext tls, ThreadGroup& threads);

}  // namespace weightlift
