// The receiving end of gRPC links.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "transport/grpc/endpoint.h"
#include "transport/grpc/tls_identity.h"
#include "transport/peer_address.h"
#include "transport/port_core.h"

namespace weightlift {

// A gRPC server that receives the messages of peers' links and delivers them to ports.
class GrpcListener {
 public:
  // Serves `ports`, which outlive it, to whoever has `token`.
  static absl::StatusOr<std::unique_ptr<GrpcListener>> Start(
      const NetworkAddress& address, std::string token, const std::optional<TlsIdentity>& identity,
      const PortTable& ports);

  // Closes all links.
  virtual ~GrpcListener() = default;

  virtual uint16_t port() const = 0;
};

// gRPC receives into small blocks from malloc, which would hand their pages back to the kernel
// after each message and fault them in again for the next. While any result of this function
// exists, malloc keeps the pages.
std::shared_ptr<void> KeepFreedHeap();

}  // namespace weightlift
