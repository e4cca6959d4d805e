// Whom the service's transport admits, and what it makes of peers that misbehave.
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "absl/strings/str_cat.h"
#include "base/testing.h"
#include "base/unix_socket.h"
#include "transport/shm/shared_memory_transport.h"
#include "transport/socket_transport.h"
#include "transport/tcp/tcp_wire.h"
#include "transport/testing/fake_transport.h"
#include "transport/testing/testing.h"
#include "transport/tls_identity.h"

namespace weightlift {
namespace {

using Code = absl::StatusCode;

// A sender and a receiver, for load 7.
struct Pair {
  explicit Pair(SocketTransportOptions options) {
    options.listen = NetworkAddress{.host = "127.0.0.1"};
    from = NewSocketTransport(options).value();
    to = NewSocketTransport(options).value();
    peer = PeerAddress::Parse(to->address()).value();
    sender.emplace(*from, PortOptions{7, {to->address()}, kMiB, 2 * kMiB});
    receiver.emplace(*to, PortOptions{7, {}, kMiB, 0, 1});
  }

  absl::Status ErrorFor(const PeerAddress& address) {
    const auto link = sender->port().Connect(address.Serialize());
    sender->Send(*link, ++id, kMiB);
    const absl::Status status = sender->AwaitDone(id);
    EXPECT_THAT(status.message(), testing::Not(testing::HasSubstr(address.token)));
    return status;
  }

  void ExpectToWork() {
    EXPECT_EQ(receiver->arrived(), 0U);
    const auto link = sender->port().Connect(peer.Serialize());
    sender->Send(*link, ++id, kMiB);
    EXPECT_TRUE(RecordingPort::IsIntact(*receiver->AwaitArrival()));
    WL_EXPECT_OK(sender->AwaitDone(id));
  }

  Descriptor Call() const {
    Descriptor client(socket(AF_INET, SOCK_STREAM, 0));
    const sockaddr_in address{.sin_family = AF_INET,
                              .sin_port = htons(NetworkAddress::Parse(peer.network)->port),
                              .sin_addr = {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(client.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
              0);
    return client;
  }

  std::unique_ptr<Transport> from;
  std::unique_ptr<Transport> to;
  PeerAddress peer;
  std::optional<RecordingPort> sender;
  std::optional<RecordingPort> receiver;
  uint64_t id = 0;
};

const std::vector<SocketTransportOptions>& AllWays() {
  static const std::vector<SocketTransportOptions> ways = {
      {}, {.shared_memory = false}, {.tls = true, .shared_memory = false}};
  return ways;
}

TEST(SocketTransport, RefusesAWrongToken) {
  for (const SocketTransportOptions& way : AllWays()) {
    Pair pair(way);
    PeerAddress wrong = pair.peer;
    wrong.token = NewSecret();
    EXPECT_THAT(pair.ErrorFor(wrong), IsError(Code::kUnauthenticated, "token"));
    pair.ExpectToWork();
  }
}

TEST(SocketTransport, TrustsOnlyThePinnedCertificate) {
  Pair pair({.tls = true, .shared_memory = false});
  PeerAddress wrong = pair.peer;
  wrong.pin = PinOf(TlsIdentity::New()->certificate);
  EXPECT_THAT(pair.ErrorFor(wrong), IsError(Code::kUnavailable, "not the one that the peer"));
  wrong.pin = "";
  EXPECT_THAT(pair.ErrorFor(wrong), IsError(Code::kFailedPrecondition, "TLS"));
  pair.ExpectToWork();
}

TEST(SocketTransport, DoesNotDialAnotherMachinesLoopback) {
  Pair pair({});
  PeerAddress far = pair.peer;
  far.scope = "elsewhere";
  EXPECT_THAT(pair.ErrorFor(far), IsError(Code::kFailedPrecondition, "--peer-listen"));
}

TEST(SocketTransport, LocalPeersNeedNoNetworkAndFallBackOnIt) {
  Pair pair({});
  const PeerAddress whole = pair.peer;
  pair.peer.network = "";
  pair.ExpectToWork();
  pair.peer = whole;
  pair.peer.socket = NewSecret();
  const Descriptor busy = ListenForLocalPeers(pair.peer.socket).value();
  ASSERT_EQ(listen(busy.get(), 0), 0);
  const Descriptor queued = ConnectToLocalPeer(pair.peer.socket).value();
  pair.ExpectToWork();
}

TEST(SocketTransport, SendsNothingToThePortOfALocalPeerThatHasGone) {
  Pair pair({});
  pair.peer.socket = NewSecret();
  EXPECT_THAT(pair.ErrorFor(pair.peer), IsError(Code::kUnavailable, "has gone"));
  EXPECT_EQ(pair.receiver->arrived(), 0U);
}

TEST(SocketTransport, SaysSoWhenSharedMemoryIsRefused) {
  Pair pair({});
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit small = {kMiB, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  pair.sender.emplace(*pair.from, PortOptions{7, {pair.to->address()}, kMiB, 2 * kMiB});
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &before), 0);
  EXPECT_THAT(pair.sender->fallbacks(), testing::Contains(testing::HasSubstr("using the network")));
  pair.ExpectToWork();
}

TEST(SocketTransport, AnAdvertisedAddressIsPublishedAndHasNoLocalPeers) {
  const Pair pair({.advertise = NetworkAddress{.host = "localhost", .port = 9}});
  EXPECT_EQ(pair.peer.network, "localhost:9");
  EXPECT_EQ(pair.peer.socket, "");
  EXPECT_THAT(NewSocketTransport({.advertise = NetworkAddress{.host = "0.0.0.0"}}),
              IsError(Code::kInvalidArgument, "cannot dial"));
}

TEST(SocketTransport, ATakenPortIsRefused) {
  const Pair pair({});
  EXPECT_THAT(NewSocketTransport({.listen = *NetworkAddress::Parse(pair.peer.network)}),
              IsError(Code::kFailedPrecondition, "cannot listen for peers"));
}

TEST(SocketTransport, APeerThatGoesFailsTheLink) {
  for (const SocketTransportOptions& way : AllWays()) {
    Pair pair(way);
    const auto link = pair.sender->port().Connect(pair.to->address());
    pair.sender->Send(*link, 1, kMiB);
    pair.receiver->AwaitArrival();
    WL_EXPECT_OK(pair.sender->AwaitDone(1));
    pair.receiver.reset();
    pair.to.reset();
    pair.sender->Send(*link, 2, kMiB);
    EXPECT_FALSE(pair.sender->AwaitDone(2).ok());
  }
}

TEST(SocketTransport, ALocalPeersMessageEndsOnlyWhenItsMemoryIsNoLongerRead) {
  Pair pair({});
  auto link = pair.sender->port().Connect(pair.to->address());
  pair.sender->Send(*link, 100, kMiB);
  std::unique_ptr<Arrival> arrival = pair.receiver->AwaitArrival();
  link.reset();
  PeerAddress wrong = pair.peer;
  wrong.token = NewSecret();
  EXPECT_FALSE(pair.ErrorFor(wrong).ok());  // By now both ends have seen the link close.
  EXPECT_EQ(pair.sender->done(), 1U);
  arrival.reset();
  WL_EXPECT_OK(pair.sender->AwaitDone(100));
}

TEST(SocketTransport, SurvivesGarbageOnItsPort) {
  for (const bool tls : {false, true}) {
    Pair pair({.tls = tls, .shared_memory = false});
    const Descriptor client = pair.Call();
    std::string bytes(4096, '\xfe');
    ASSERT_EQ(send(client.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), 4096);
    shutdown(client.get(), SHUT_WR);
    while (recv(client.get(), bytes.data(), bytes.size(), 0) > 0) {
    }
    pair.ExpectToWork();
  }
}

TEST(SocketTransport, RefusesFramesOutOfTurn) {
  Pair pair({.shared_memory = false});
  TcpFrame hello{.kind = TcpFrame::kHello, .id = 7};
  std::memcpy(hello.label.data(), pair.peer.token.data(), kSecretLength);
  const auto refusal_of = [&](const std::vector<TcpFrame>& frames) {
    const Descriptor client = pair.Call();
    send(client.get(), frames.data(), frames.size() * sizeof(TcpFrame), MSG_NOSIGNAL);
    TcpFrame reply;
    while (reply.kind == TcpFrame::kPing &&
           recv(client.get(), &reply, sizeof(reply), MSG_WAITALL) > 0) {
    }
    EXPECT_EQ(reply.kind, TcpFrame::kRefusal);
    return static_cast<Refusal>(reply.id);
  };
  EXPECT_EQ(refusal_of({{.kind = TcpFrame::kMessage, .bytes = 1}}), Refusal::kNonsense);
  EXPECT_EQ(refusal_of({{.kind = TcpFrame::kHello, .id = 7}}), Refusal::kWrongToken);
  for (const auto kind : {TcpFrame::kHello, TcpFrame::kMessage, TcpFrame::kCredit}) {
    EXPECT_EQ(refusal_of({hello, {.kind = kind}}), Refusal::kNonsense);
  }
  EXPECT_EQ(refusal_of({hello, {.kind = TcpFrame::kMessage, .bytes = UINT64_MAX}}),
            Refusal::kOversize);
  pair.ExpectToWork();
}

TEST(SocketTransport, SilentCallersKeepNoPeerOut) {
  Pair pair({.shared_memory = false});
  std::vector<Descriptor> silent;
  while (silent.size() < 200) silent.push_back(pair.Call());
  pair.ExpectToWork();
  for (TcpFrame ping; recv(silent.front().get(), &ping, sizeof(ping), 0) > 0;) {
  }
  // It was closed to make room, and not for its silence.
  char byte = 0;
  EXPECT_NE(recv(silent.back().get(), &byte, 1, MSG_DONTWAIT), 0);
}

TEST(SocketTransport, ASenderThatGoesInMidMessageLeavesItsSlotFree) {
  Pair pair({.shared_memory = false});
  std::array<TcpFrame, 3> frames = {{{.kind = TcpFrame::kHello, .id = 7},
                                     {.kind = TcpFrame::kMessage, .bytes = kMiB},
                                     {.kind = TcpFrame::kPing}}};
  std::memcpy(frames[0].label.data(), pair.peer.token.data(), kSecretLength);
  ASSERT_EQ(send(pair.Call().get(), frames.data(), sizeof(frames), MSG_NOSIGNAL), sizeof(frames));
  pair.ExpectToWork();
}

TEST(SocketTransport, OpensMoreConnectionsOnlyWhileMessagesWait) {
  Pair pair({.shared_memory = false});
  const Descriptor deaf = ListenOn({.host = "127.0.0.1"}).value();
  pair.peer.network = absl::StrCat("127.0.0.1:", PortOf(deaf));
  RecordingPort sender(
      *pair.from,
      {.load = 7, .message_bytes = 4 * kMiB, .outbound_bytes = 5 * kMiB, .connections = 3});
  const auto link = sender.port().Connect(pair.peer.Serialize());
  std::vector<Descriptor> accepted;
  const auto accept_within = [&](int milliseconds) {
    pollfd called{deaf.get(), POLLIN};
    if (poll(&called, 1, milliseconds) <= 0) return false;
    return accepted.emplace_back(accept4(deaf.get(), nullptr, nullptr, SOCK_CLOEXEC)).valid();
  };
  sender.Send(*link, 0, 4 * kMiB);
  EXPECT_TRUE(accept_within(-1));
  EXPECT_FALSE(accept_within(20));
  for (uint64_t id = 1; id < 40; ++id) sender.Send(*link, id, 4 * kMiB);
  EXPECT_TRUE(accept_within(30'000) && accept_within(30'000));
  EXPECT_FALSE(accept_within(20));
}

TEST(SocketTransport, RefusesALocalPeerThatCouldMakeItFault) {
  using Packet = ShmPacket;
  Pair pair({});
  const auto offer = [&](int fd, uint64_t bytes, const Packet& message,
                         size_t size = sizeof(Packet)) {
    const Descriptor socket = ConnectToLocalPeer(pair.peer.socket).value();
    Packet packet{.kind = Packet::kHello, .id = 7, .count = bytes};
    std::memcpy(packet.label.data(), pair.peer.token.data(), kSecretLength);
    send(socket.get(), &packet, sizeof(packet), MSG_NOSIGNAL);
    WL_EXPECT_OK(SendDescriptor(socket.get(), fd));
    send(socket.get(), &message, size, MSG_NOSIGNAL);
    pollfd answer{socket.get(), POLLIN};
    while (poll(&answer, 1, -1) < 0 || recv(socket.get(), &packet, sizeof(packet), 0) < 0) {
    }
    EXPECT_EQ(packet.kind, Packet::kRefusal);
    return static_cast<Refusal>(packet.id);
  };
  Fallbacks fallbacks;
  const PortMemory sealed = NewSharedPortMemory(kMiB, fallbacks).value();
  const Descriptor unsealed(memfd_create("test", 0));
  ASSERT_EQ(ftruncate(unsealed.get(), kMiB), 0);
  const Packet fine{.kind = Packet::kMessage, .count = 1, .pieces = {{{0, 1}}}};
  EXPECT_EQ(offer(unsealed.get(), kMiB, fine), Refusal::kCannotMap);
  EXPECT_EQ(offer(sealed.fd, 2 * kMiB, fine), Refusal::kCannotMap);
  EXPECT_EQ(offer(sealed.fd, UINT64_MAX, fine), Refusal::kCannotMap);
  EXPECT_EQ(offer(sealed.fd, kMiB, fine, 5), Refusal::kNonsense);
  for (const uint64_t offset : {kMiB - 1, kMiB + 1, UINT64_MAX}) {
    EXPECT_EQ(
        offer(sealed.fd, kMiB, {.kind = Packet::kMessage, .count = 1, .pieces = {{{offset, 2}}}}),
        Refusal::kNonsense);
  }
  pair.ExpectToWork();
}

TEST(FakeNetwork, DealsEachFate) {
  using Fate = FakeNetwork::Fate;
  FakeNetwork network;
  const auto transport = network.NewTransport();
  RecordingPort own(*transport, {7, {}, kMiB, 2 * kMiB, 4});
  Fate fate = Fate::kHold;
  network.SetHook([&](const FakeNetwork::Message& message) {
    if (fate == Fate::kDeliver) message.payload[0] ^= std::byte{1};
    return fate;
  });
  auto link = own.port().Connect(transport->address());
  own.Send(*link, 0, 100);
  EXPECT_EQ(own.arrived(), 0U);
  EXPECT_EQ(network.Release(), 1);
  EXPECT_GT(own.AwaitArrival()->payload().size(), 2U);
  fate = Fate::kDeliver;
  own.Send(*link, 1, 100);
  EXPECT_FALSE(RecordingPort::IsIntact(*own.AwaitArrival()));
  for (const size_t arrivals : {0, 1}) {
    fate = arrivals == 0 ? Fate::kCutBefore : Fate::kCutAfter;
    link = own.port().Connect(transport->address());
    own.Send(*link, 2 + arrivals, 100);
    EXPECT_THAT(own.AwaitDone(2 + arrivals), IsError(Code::kUnavailable, "cut"));
    EXPECT_EQ(own.arrived(), arrivals);
  }
  EXPECT_EQ(network.LinksMade(0), 3);
  EXPECT_EQ(network.MostLinksAtOnce(0), 2);
}

}  // namespace
}  // namespace weightlift
