// TCP sockets that never block, with or without TLS.
#pragma once

#include <openssl/types.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/descriptor.h"
#include "base/waker.h"
#include "transport/grpc/endpoint.h"
#include "transport/tls_identity.h"

namespace weightlift {

// A peer that takes longer than this to connect, or says nothing for this long, has gone.
inline constexpr absl::Duration kPeerTimeout = absl::Seconds(8);

// The TLS 1.3 settings of both ends of a worker's connections. Null stands for no TLS.
using TlsContext = std::shared_ptr<SSL_CTX>;
absl::StatusOr<TlsContext> NewTlsContext(const TlsIdentity& identity);

// Like Waker's constructor, but a process that is out of descriptors gets an error.
absl::StatusOr<std::shared_ptr<Waker>> NewWaker();

// A socket that listens on `address`. A wildcard stands for both IPv4 and IPv6.
absl::StatusOr<Descriptor> ListenOn(const NetworkAddress& address);
uint16_t PortOf(const Descriptor& socket);

// One end of a connection, for one thread. Destruction drops whatever has not been sent yet.
class TcpStream {
 public:
  // `waker` ends any one wait, and outlives this. `stop` ends all, with CANCELLED.
  TcpStream(const Waker& waker, const std::stop_token& stop);
  ~TcpStream();

  // Either of these comes first. With TLS, Dial accepts only the certificate that has `pin`.
  absl::Status Dial(const NetworkAddress& address, const TlsContext& tls, const std::string& pin);
  absl::Status Accept(Descriptor socket, const TlsContext& tls);

  // Both return how many bytes they have moved, which is 0 if they would have to wait. After such a
  // Write, the next must be of the same bytes.
  absl::StatusOr<size_t> Read(std::span<std::byte> into);
  absl::StatusOr<size_t> Write(std::span<const std::byte> bytes);
  // While corked, only full packets leave.
  void Cork(bool corked);

  // Waits for one of these events of poll, for a wake, or until that time by SteadyNow.
  absl::Status Wait(int events, absl::Time until) const;

 private:
  absl::Status Connect(const NetworkAddress& address, absl::Time deadline);
  absl::Status Handshake(const TlsContext& tls, bool as_client, absl::Time deadline);
  // For a TLS call that has not succeeded: the events that it waits for, or why it has failed.
  absl::StatusOr<int> TlsOutcome(int result) const;

  const Waker& waker_;
  const std::stop_token stop_;
  const std::stop_callback<std::function<void()>> on_stop_;
  Descriptor socket_;
  std::unique_ptr<SSL, void (*)(SSL*)> ssl_;
  uint64_t bytes_under_key_ = 0;
};

}  // namespace weightlift
