#include "transport/socket_transport.h"

#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "transport/shm/shared_memory_transport.h"
#include "transport/tcp/tcp_link.h"
#include "transport/tcp/tcp_listener.h"

namespace weightlift {
namespace {

constexpr std::chrono::milliseconds kRetry(100);

// Connecting a datagram socket only picks a route.
absl::StatusOr<std::string> OwnIpTowards(const NetworkAddress& landmark) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  const std::string port = absl::StrCat(std::max<int>(landmark.port, 1));
  if (const int error = getaddrinfo(landmark.host.c_str(), port.c_str(), &hints, &found)) {
    return absl::UnavailableError(
        absl::StrCat("cannot resolve ", landmark.host, ": ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  for (; found != nullptr; found = found->ai_next) {
    const Descriptor probe(socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage storage{};
    auto* own = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof(storage);
    std::array<char, NI_MAXHOST> ip{};
    if (connect(probe.get(), found->ai_addr, found->ai_addrlen) == 0 &&
        getsockname(probe.get(), own, &size) == 0 &&
        getnameinfo(own, size, ip.data(), ip.size(), nullptr, 0, NI_NUMERICHOST) == 0) {
      return ip.data();
    }
  }
  return absl::UnavailableError(absl::StrCat("there is no route to ", landmark.host));
}

// The service's Transport. For each peer it picks a link: in-process, shared memory or TCP.
class SocketTransport final : public Transport {
 public:
  explicit SocketTransport(SocketTransportOptions options) : options_(std::move(options)) {}

  absl::Status Start() {
    if (options_.advertise.has_value() && options_.advertise->IsWildcard()) {
      return absl::InvalidArgumentError(
          absl::StrCat("peers cannot dial ", options_.advertise->ToString()));
    }
    if (options_.tls) {
      WL_ASSIGN_OR_RETURN(const TlsIdentity identity, TlsIdentity::New());
      WL_ASSIGN_OR_RETURN(tls_, NewTlsContext(identity));
      own_.pin = PinOf(identity.certificate);
    }
    if (options_.shared_memory && !options_.advertise.has_value())
      shared_memory_.emplace(own_, ports_);
    if (options_.listen.has_value()) WL_RETURN_IF_ERROR(Listen(*options_.listen));
    publisher_ = std::jthread([this](const std::stop_token& stop) { KeepTrying(stop); });
    // So that a worker usually has its address when it first registers.
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::seconds(1), [&] { return tried_; });
    return absl::OkStatus();
  }

  std::string address() const override {
    const std::scoped_lock lock(mutex_);
    return address_;
  }

  absl::StatusOr<std::unique_ptr<Port>> Open(PortOptions options, Fallbacks& fallbacks) override {
    WL_ASSIGN_OR_RETURN(PortMemory memory,
                        shared_memory_.has_value()
                            ? shared_memory_->MemoryFor(options, fallbacks)
                            : PortMemory::Private(options.outbound_bytes, fallbacks));
    return ports_.Open(std::move(options), std::move(memory),
                       std::bind_front(&SocketTransport::Connect, this), fallbacks);
  }

 private:
  absl::Status Listen(const NetworkAddress& address) {
    WL_ASSIGN_OR_RETURN(listener_, ListenForLinks(address, own_.token, tls_, ports_));
    return absl::OkStatus();
  }

  absl::Status Publish() {
    NetworkAddress reached = options_.listen.value_or(NetworkAddress{.host = "::"});
    if (reached.IsWildcard() && (listener_ == nullptr || !options_.advertise.has_value())) {
      WL_ASSIGN_OR_RETURN(reached.host, OwnIpTowards(options_.landmark));
    }
    if (listener_ == nullptr) WL_RETURN_IF_ERROR(Listen(reached));
    reached = options_.advertise.value_or(reached);
    if (reached.port == 0) reached.port = listener_->port();
    PeerAddress own = own_;
    own.network = reached.ToString();
    const std::scoped_lock lock(mutex_);
    address_ = own.Serialize();
    return absl::OkStatus();
  }

  void KeepTrying(const std::stop_token& stop) {
    for (absl::Status last; !stop.stop_requested();) {
      const absl::Status status = Publish();
      if (!status.ok() && status != std::exchange(last, status) && options_.log) {
        options_.log(absl::StrCat("peers cannot reach this worker yet (", status.message(), ")"));
      }
      std::unique_lock lock(mutex_);
      tried_ = true;
      changed_.notify_all();
      if (status.ok()) return;
      changed_.wait_for(lock, stop, kRetry, [] { return false; });
    }
  }

  std::unique_ptr<PeerLink> Connect(const std::shared_ptr<PortCore>& port,
                                    const std::string& address) {
    const std::optional<PeerAddress> peer = PeerAddress::Parse(address);
    if (!peer.has_value()) return NewFailedLink(GarbledAddressError());
    if (peer->token == own_.token) return NewInnerLink(port, ports_.Find(port->options().load));
    if (shared_memory_.has_value()) {
      if (std::unique_ptr<PeerLink> link = shared_memory_->Connect(port, *peer)) return link;
    }
    if (const absl::Status status = CheckDialable(*peer); !status.ok())
      return NewFailedLink(status);
    return NewTcpLink(port, *peer, tls_, link_threads_);
  }

  absl::Status CheckDialable(const PeerAddress& peer) const {
    const absl::StatusOr<NetworkAddress> network = NetworkAddress::Parse(peer.network);
    if (!network.ok() || network->ToString() != peer.network || network->IsWildcard()) {
      return GarbledAddressError();
    }
    if (network->IsLoopback() && peer.scope != own_.scope) {
      return absl::FailedPreconditionError(absl::StrCat(
          peer.network, ": the peer listens on another machine's loopback; give it --peer-listen"));
    }
    if (peer.pin.empty() == options_.tls) {
      return absl::FailedPreconditionError(
          absl::StrCat(peer.network, ": only one of the two workers uses TLS"));
    }
    return absl::OkStatus();
  }

  const SocketTransportOptions options_;
  PeerAddress own_ = PeerAddress::New();
  TlsContext tls_;
  PortTable ports_;
  std::optional<SharedMemoryTransport> shared_memory_;
  ThreadGroup link_threads_;
  std::unique_ptr<Acceptor> listener_;

  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  bool tried_ = false;
  std::string address_;
  std::jthread publisher_;  // Last: it uses all of the above.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> NewSocketTransport(SocketTransportOptions options) {
  auto transport = std::make_unique<SocketTransport>(std::move(options));
  WL_RETURN_IF_ERROR(transport->Start());
  return transport;
}

}  // namespace weightlift
