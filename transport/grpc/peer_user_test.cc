#include "transport/grpc/peer_user.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/fsuid.h>
#include <sys/socket.h>

#include <string>

#include "base/descriptor.h"
#include "base/testing.h"
#include "transport/grpc/loopback.h"

namespace weightlift {
namespace {

uint16_t PortOf(const Descriptor& fd) {
  sockaddr_in6 address{};  // Both families have the port in one place.
  socklen_t size = sizeof(address);
  CHECK_EQ(getsockname(fd.get(), reinterpret_cast<sockaddr*>(&address), &size), 0);
  return ntohs(address.sin6_port);
}

// `attach` is bind or connect. Not valid if that fails.
Descriptor SocketAt(const std::string& ip, uint16_t port,
                    int (*attach)(int, const sockaddr*, socklen_t)) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  CHECK_EQ(getaddrinfo(ip.c_str(), std::to_string(port).c_str(), &hints, &found), 0);
  Descriptor fd(socket(found->ai_family, SOCK_STREAM, 0));
  if (attach(fd.get(), found->ai_addr, found->ai_addrlen) != 0) fd = {};
  freeaddrinfo(found);
  return fd;
}

void ExpectOnlyHeldSocketsToHaveUsers(const std::string& ip, const std::string& spelled) {
  const Descriptor listener = SocketAt(spelled, 0, bind);
  if (!listener.valid()) GTEST_SKIP() << "there is no " << spelled;
  ASSERT_EQ(listen(listener.get(), 1), 0);
  const NetworkAddress server{.host = ip, .port = PortOf(listener)};
  // Where that is allowed, the client is another user, so that the two ends can be told apart.
  setfsuid(4321);
  Descriptor dialed = SocketAt(spelled, server.port, connect);
  const uid_t user = setfsuid(geteuid());
  const NetworkAddress client{.host = ip, .port = PortOf(dialed)};
  const auto expect = [](const auto& own, const auto& peer, std::optional<uid_t> expected) {
    EXPECT_EQ(PeerUser(own, peer, SocketTable::kSockDiag), expected);
    EXPECT_EQ(PeerUser(own, peer, SocketTable::kProcNet), expected);
  };

  expect(client, server, std::nullopt);
  const Descriptor accepted(accept(listener.get(), nullptr, nullptr));
  expect(client, server, geteuid());
  expect(server, client, user);
  expect(NetworkAddress{.host = ip, .port = 1}, server, std::nullopt);
  dialed = {};
  expect(server, client, std::nullopt);
}

TEST(PeerUser, OverIpv4) { ExpectOnlyHeldSocketsToHaveUsers("127.0.0.1", "127.0.0.1"); }
TEST(PeerUser, OverIpv6) { ExpectOnlyHeldSocketsToHaveUsers("::1", "::1"); }
TEST(PeerUser, OverIpv4OnIpv6Sockets) {
  ExpectOnlyHeldSocketsToHaveUsers("127.0.0.1", "::ffff:127.0.0.1");
}

TEST(ConnectIfLoopback, TrustsNoServerBeforeItAccepts) {
  const Descriptor listener = SocketAt("127.0.0.1", 0, bind);
  const NetworkAddress server{.host = "127.0.0.1", .port = PortOf(listener)};
  EXPECT_THAT(ConnectIfLoopback(server, absl::Minutes(1), {}),
              IsError(absl::StatusCode::kUnavailable, "refused"));
  ASSERT_EQ(listen(listener.get(), 2), 0);
  EXPECT_THAT(ConnectIfLoopback(server, absl::ZeroDuration(), {}),
              IsError(absl::StatusCode::kUnavailable, "timed out"));
  std::stop_source stop;
  stop.request_stop();
  EXPECT_THAT(ConnectIfLoopback(server, absl::Minutes(1), stop.get_token()),
              IsError(absl::StatusCode::kCancelled, ""));
}

}  // namespace
}  // namespace weightlift
