// The receiving end of TCP links.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "transport/port_core.h"
#include "transport/tcp/tcp_stream.h"

namespace weightlift {

// A server that receives the messages of peers' links and delivers them to ports.
class TcpListener {
 public:
  // Serves `ports`, which outlive it, to whoever has `token`.
  static absl::StatusOr<std::unique_ptr<TcpListener>> Start(const NetworkAddress& address,
                                                            std::string token, TlsContext tls,
                                                            const PortTable& ports);

  // Closes all links.
  virtual ~TcpListener() = default;

  virtual uint16_t port() const = 0;
};

}  // namespace weightlift
