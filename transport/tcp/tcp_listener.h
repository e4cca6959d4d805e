// The receiving end of TCP links.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "transport/port_core.h"
#include "transport/tcp/acceptor.h"
#include "transport/tcp/tcp_stream.h"

namespace weightlift {

// Receives the messages of peers' links and delivers them to `ports`, which outlive the result, for
// whoever has `token`.
absl::StatusOr<std::unique_ptr<Acceptor>> ListenForLinks(const NetworkAddress& address,
                                                         std::string token, TlsContext tls,
                                                         const PortTable& ports);

}  // namespace weightlift
