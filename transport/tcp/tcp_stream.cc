#include "transport/tcp/tcp_stream.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/units.h"

namespace weightlift {
namespace {

// Well within what TLS 1.3 allows for one AES-GCM key.
constexpr uint64_t kMostBytesUnderKey = 64 * kGiB;

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

absl::Status LastSocketError() { return absl::UnavailableError(ErrnoText(errno)); }
absl::Status ClosedByPeer() { return absl::UnavailableError("the peer closed the connection"); }
absl::Status NoAnswer() { return absl::UnavailableError("the peer does not answer"); }

absl::StatusOr<Addresses> Resolve(const NetworkAddress& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = absl::StrCat(address.port);
  if (const int error = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    return absl::UnavailableError(absl::StrCat("cannot resolve it: ", gai_strerror(error)));
  }
  return Addresses(found, freeaddrinfo);
}

Descriptor SocketFor(const addrinfo& address) {
  return Descriptor(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

template <typename Value>
void SetOption(const Descriptor& socket, int level, int name, Value value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

}  // namespace

absl::StatusOr<TlsContext> NewTlsContext(const TlsIdentity& identity) {
  const auto text_of = [](const std::string& pem) {
    return std::shared_ptr<BIO>(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())),
                                BIO_vfree);
  };
  const std::shared_ptr<X509> certificate(
      PEM_read_bio_X509(text_of(identity.certificate).get(), nullptr, nullptr, nullptr), X509_free);
  const std::shared_ptr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(text_of(identity.key).get(), nullptr, nullptr, nullptr),
      EVP_PKEY_free);
  TlsContext context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* settings = context.get();
  if (settings == nullptr || SSL_CTX_use_certificate(settings, certificate.get()) != 1 ||
      SSL_CTX_use_PrivateKey(settings, key.get()) != 1 ||
      SSL_CTX_set_min_proto_version(settings, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(settings, "TLS_AES_128_GCM_SHA256") != 1) {
    return absl::InternalError("OpenSSL cannot set up TLS for the peers");
  }
  SSL_CTX_set_num_tickets(settings, 0);
  SSL_CTX_set_mode(settings, SSL_MODE_ENABLE_PARTIAL_WRITE);
  SSL_CTX_set_options(settings, SSL_OP_IGNORE_UNEXPECTED_EOF);  // Each message has its length.
  // One system call a record, not two. A larger buffer is slower: OpenSSL moves all that is left in
  // it to the front for each record.
  SSL_CTX_set_read_ahead(settings, 1);
  return context;
}

absl::StatusOr<std::shared_ptr<Waker>> NewWaker() {
  Descriptor event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event.valid()) return LastSocketError();
  return std::make_shared<Waker>(std::move(event));
}

absl::StatusOr<Descriptor> ListenOn(const NetworkAddress& address) {
  const std::vector<std::string> hosts =
      address.IsWildcard() ? std::vector<std::string>{"::", "0.0.0.0"} : std::vector{address.host};
  absl::Status status;
  for (const std::string& host : hosts) {
    WL_ASSIGN_OR_RETURN(const Addresses found, Resolve({host, address.port}));
    for (const addrinfo* one = found.get(); one != nullptr; one = one->ai_next) {
      Descriptor socket = SocketFor(*one);
      SetOption(socket, SOL_SOCKET, SO_REUSEADDR, 1);
      SetOption(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
      if (bind(socket.get(), one->ai_addr, one->ai_addrlen) == 0 &&
          listen(socket.get(), SOMAXCONN) == 0) {
        return socket;
      }
      const bool taken = errno == EADDRINUSE;
      status = LastSocketError();
      if (taken) return status;
    }
  }
  return status;
}

uint16_t PortOf(const Descriptor& socket) {
  sockaddr_in6 address{};  // An IPv4 address has its port in the same place.
  socklen_t size = sizeof(address);
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

TcpStream::TcpStream(const Waker& waker, const std::stop_token& stop)
    : waker_(waker),
      stop_(stop),
      on_stop_(stop, [&waker] { waker.Wake(); }),
      ssl_(nullptr, SSL_free) {}

// A connection with nothing left to drop ends in order, so that proxies log no reset.
TcpStream::~TcpStream() {
  int unsent = 0;
  if (socket_.valid() && ioctl(socket_.get(), TIOCOUTQ, &unsent) == 0 && unsent == 0) {
    SetOption(socket_, SOL_SOCKET, SO_LINGER, linger{});
  }
}

absl::Status TcpStream::Dial(const NetworkAddress& address, const TlsContext& tls,
                             const std::string& pin) {
  const absl::Time deadline = SteadyNow() + kPeerTimeout;
  WL_RETURN_IF_ERROR(Connect(address, deadline));
  SetOption(socket_, SOL_SOCKET, SO_LINGER, linger{.l_onoff = 1});
  WL_RETURN_IF_ERROR(Handshake(tls, /*as_client=*/true, deadline));
  // The handshake has proved that the peer has this certificate's key.
  if (tls == nullptr || PinOf(SSL_get0_peer_certificate(ssl_.get())) == pin) {
    return absl::OkStatus();
  }
  return absl::UnavailableError("its certificate is not the one that the peer published");
}

absl::Status TcpStream::Accept(Descriptor socket, const TlsContext& tls) {
  socket_ = std::move(socket);
  return Handshake(tls, /*as_client=*/false, SteadyNow() + kPeerTimeout);
}

absl::Status TcpStream::Connect(const NetworkAddress& address, absl::Time deadline) {
  WL_ASSIGN_OR_RETURN(const Addresses found, Resolve(address));
  absl::Status status;
  for (const addrinfo* one = found.get(); one != nullptr; one = one->ai_next) {
    socket_ = SocketFor(*one);
    if (!socket_.valid()) {
      status = LastSocketError();
      continue;
    }
    // Calling connect again tells how the attempt stands.
    while (connect(socket_.get(), one->ai_addr, one->ai_addrlen) != 0) {
      if (errno != EINPROGRESS && errno != EALREADY) {
        status = LastSocketError();
        socket_ = Descriptor();
        break;
      }
      if (SteadyNow() >= deadline) return NoAnswer();
      WL_RETURN_IF_ERROR(Wait(POLLOUT, deadline));
    }
    if (socket_.valid()) return absl::OkStatus();
  }
  return status;
}

absl::Status TcpStream::Handshake(const TlsContext& tls, bool as_client, absl::Time deadline) {
  SetOption(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
  if (tls == nullptr) return absl::OkStatus();
  ssl_.reset(SSL_new(tls.get()));
  if (ssl_ == nullptr || SSL_set_fd(ssl_.get(), socket_.get()) != 1) {
    return absl::ResourceExhaustedError("OpenSSL is out of memory");
  }
  while (true) {
    const int result = as_client ? SSL_connect(ssl_.get()) : SSL_accept(ssl_.get());
    if (result == 1) return absl::OkStatus();
    WL_ASSIGN_OR_RETURN(const int events, TlsOutcome(result));
    if (SteadyNow() >= deadline) return NoAnswer();
    WL_RETURN_IF_ERROR(Wait(events, deadline));
  }
}

absl::StatusOr<int> TcpStream::TlsOutcome(int result) const {
  switch (SSL_get_error(ssl_.get(), result)) {
    case SSL_ERROR_WANT_READ:
      return POLLIN;
    case SSL_ERROR_WANT_WRITE:
      return POLLOUT;
    case SSL_ERROR_SSL: {
      const char* reason = ERR_reason_error_string(ERR_peek_error());
      ERR_clear_error();
      return absl::UnavailableError(absl::StrCat("TLS failed: ", absl::NullSafeStringView(reason)));
    }
    default:
      ERR_clear_error();
      return ClosedByPeer();
  }
}

absl::StatusOr<size_t> TcpStream::Read(std::span<std::byte> into) {
  if (ssl_ != nullptr) {
    size_t bytes = 0;
    if (SSL_read_ex(ssl_.get(), into.data(), into.size(), &bytes) == 1) return bytes;
    WL_RETURN_IF_ERROR(TlsOutcome(0).status());
    return 0;
  }
  const ssize_t bytes = recv(socket_.get(), into.data(), into.size(), 0);
  if (bytes == 0) return ClosedByPeer();
  if (bytes < 0 && errno != EAGAIN) return LastSocketError();
  return std::max<ssize_t>(bytes, 0);
}

absl::StatusOr<size_t> TcpStream::Write(std::span<const std::byte> bytes) {
  if (ssl_ == nullptr) {
    const ssize_t sent = send(socket_.get(), bytes.data(), bytes.size(), 0);
    if (sent < 0 && errno != EAGAIN) return LastSocketError();
    return std::max<ssize_t>(sent, 0);
  }
  size_t sent = 0;
  if (SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &sent) != 1) {
    WL_RETURN_IF_ERROR(TlsOutcome(0).status());
    return 0;
  }
  bytes_under_key_ += sent;
  if (bytes_under_key_ >= kMostBytesUnderKey &&
      SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1) {
    bytes_under_key_ = 0;
  }
  return sent;
}

void TcpStream::Cork(bool corked) { SetOption(socket_, IPPROTO_TCP, TCP_CORK, corked ? 1 : 0); }

absl::Status TcpStream::Wait(int events, absl::Time until) const {
  if (stop_.stop_requested()) return absl::CancelledError("the link was closed");
  std::array<pollfd, 2> watched = {
      {{socket_.get(), static_cast<int16_t>(events)}, {waker_.fd(), POLLIN}}};
  const timespec limit = absl::ToTimespec(std::max(until - SteadyNow(), absl::ZeroDuration()));
  if (ppoll(watched.data(), watched.size(), &limit, nullptr) <= 0) return absl::OkStatus();
  if (watched[1].revents != 0) waker_.Wait(absl::ZeroDuration());
  // With no read or write to come, nothing else would notice.
  return events == 0 && watched[0].revents != 0 ? ClosedByPeer() : absl::OkStatus();
}

}  // namespace weightlift
