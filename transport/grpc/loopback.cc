#include "transport/grpc/loopback.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <memory>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/clock.h"
#include "base/status.h"
#include "transport/grpc/peer_user.h"

namespace weightlift {
namespace {

// A gRPC server speaks as soon as it has accepted. Any other is looked at this often.
constexpr int kLookAgainMs = 50;

NetworkAddress NumericAddress(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  const std::string_view ip = absl::StripPrefix(host.data(), "::ffff:");
  return NetworkAddress::Parse(absl::StrCat("[", ip, "]:", port.data())).value_or(NetworkAddress());
}

// `get` is getsockname or getpeername. The host is empty if that fails.
NetworkAddress EndOf(int fd, int (*get)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  return get(fd, address, &size) == 0 ? NumericAddress(address, size) : NetworkAddress();
}

// A connection to a wildcard address ends at loopback too.
bool LeadsToLoopback(const addrinfo& candidate) {
  const NetworkAddress address = NumericAddress(candidate.ai_addr, candidate.ai_addrlen);
  return address.IsLoopback() || address.host == "0.0.0.0" || address.host == "::";
}

absl::Status CannotConnect(int error) {
  return absl::UnavailableError(absl::StrCat("cannot connect: ", ErrnoText(error)));
}

absl::Status Untrusted(const NetworkAddress& server, std::optional<uid_t> user) {
  return absl::PermissionDeniedError(absl::StrCat(
      "the server at ", server.ToString(), " belongs to ",
      user ? absl::StrCat("another user (uid ", *user, ")") : "a user that cannot be identified",
      "; run both as one user, give both the same --token-file, or pass --insecure to both"));
}

// The kernel names the server's user only once that has accepted the connection.
absl::Status AwaitTrustedServer(int fd, absl::Time deadline, const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    pollfd state{.fd = fd, .events = POLLIN | POLLRDHUP};
    poll(&state, 1, kLookAgainMs);
    const bool has_spoken = (state.revents & POLLIN) != 0;
    const NetworkAddress server = EndOf(fd, getpeername);
    const std::optional<uid_t> user = PeerUser(EndOf(fd, getsockname), server);
    // After the look-up: only while this connection lasts is no other one found in its place.
    poll(&state, 1, 0);
    if ((state.revents & (POLLERR | POLLHUP | POLLRDHUP)) != 0) {
      int error = 0;
      socklen_t size = sizeof(error);
      getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size);
      return CannotConnect(error == 0 ? ECONNRESET : error);
    }
    if (user && IsOwnUserOrRoot(*user)) return absl::OkStatus();
    if (user || has_spoken) return Untrusted(server, user);
    if (SteadyNow() > deadline) return CannotConnect(ETIMEDOUT);
  }
  return absl::CancelledError("interrupted");
}

absl::StatusOr<Descriptor> ConnectToTrusted(const addrinfo& server, absl::Time deadline,
                                            const std::stop_token& stop) {
  Descriptor fd(socket(server.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int on = 1;
  if (!fd.valid() || setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) != 0 ||
      (connect(fd.get(), server.ai_addr, server.ai_addrlen) != 0 && errno != EINPROGRESS)) {
    return CannotConnect(errno);
  }
  WL_RETURN_IF_ERROR(AwaitTrustedServer(fd.get(), deadline, stop));
  return fd;
}

}  // namespace

absl::StatusOr<Descriptor> ConnectIfLoopback(const NetworkAddress& address, absl::Duration timeout,
                                             const std::stop_token& stop) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(address.host.c_str(), absl::StrCat(address.port).c_str(), &hints, &found)) {
    return absl::UnavailableError(
        absl::StrCat("cannot resolve ", address.host, ": ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  const absl::Time deadline = SteadyNow() + timeout;
  absl::Status failure;
  for (; found != nullptr; found = found->ai_next) {
    if (!LeadsToLoopback(*found)) continue;
    absl::StatusOr<Descriptor> fd = ConnectToTrusted(*found, deadline, stop);
    if (fd.ok()) return fd;
    if (!absl::IsPermissionDenied(failure)) failure = fd.status();
  }
  WL_RETURN_IF_ERROR(failure);
  return Descriptor();
}

}  // namespace weightlift
