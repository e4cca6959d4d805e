// Requests and replies between processes that know each other's PeerAddress.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "transport/peer_address.h"
#include "transport/tcp/acceptor.h"
#include "transport/tcp/tcp_stream.h"

namespace weightlift {

// A connection whose calls wait, but fail with UNAVAILABLE once no byte has moved for kPeerTimeout.
// For one thread.
class MessageStream {
 public:
  // With TLS if the address has a pin. `received` counts the bytes that arrive, and may be null.
  // The calling thread gets no SIGPIPE from then on.
  static absl::StatusOr<std::unique_ptr<MessageStream>> Dial(
      std::string_view address, const std::stop_token& stop,
      std::atomic<uint64_t>* received = nullptr);

  // The peer takes `payload` with Read, after the message.
  absl::Status Send(std::string_view message, std::span<const std::byte> payload = {});
  absl::StatusOr<std::string> Receive();
  absl::Status Read(std::span<std::byte> into);

  const std::stop_token& stop() const { return stop_; }

 private:
  friend class MessageServer;

  MessageStream(std::shared_ptr<Waker> waker, const std::stop_token& stop)
      : waker_(std::move(waker)), stop_(stop), stream_(*waker_, stop) {}

  absl::Status Write(std::span<const std::byte> bytes);
  absl::Status Await(int events, absl::Time since) const;

  const std::shared_ptr<Waker> waker_;
  const std::stop_token stop_;
  TcpStream stream_;
  std::atomic<uint64_t>* received_ = nullptr;
};

// Calls its handler, on a thread of its own, for each connection that shows the token.
class MessageServer {
 public:
  using Handler = std::function<void(MessageStream&)>;

  // On a free port.
  static absl::StatusOr<MessageServer> Start(const std::string& ip, bool tls, Handler handler);

  // A serialised PeerAddress, which is a secret.
  const std::string& address() const { return address_; }

 private:
  std::string address_;
  std::unique_ptr<Acceptor> acceptor_;
};

}  // namespace weightlift
