// Whom the service's transport admits, and what it makes of peers that misbehave.
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub_callback.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <future>

#include "base/testing.h"
#include "base/unix_socket.h"
#include "transport/grpc/grpc_wire.h"
#include "transport/grpc/tls_identity.h"
#include "transport/shm/shared_memory_transport.h"
#include "transport/socket_transport.h"
#include "transport/testing/fake_transport.h"
#include "transport/testing/testing.h"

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

  absl::Status Refusal(const PeerAddress& address) {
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
    EXPECT_THAT(pair.Refusal(wrong), IsError(Code::kUnauthenticated, "token"));
    pair.ExpectToWork();
  }
}

TEST(SocketTransport, TrustsOnlyThePinnedCertificate) {
  Pair pair({.tls = true, .shared_memory = false});
  PeerAddress wrong = pair.peer;
  wrong.pin = PinOf(TlsIdentity::New()->certificate);
  EXPECT_THAT(pair.Refusal(wrong), IsError(Code::kUnavailable, "not the one that the peer"));
  wrong.pin = "";
  EXPECT_THAT(pair.Refusal(wrong), IsError(Code::kFailedPrecondition, "TLS"));
  pair.ExpectToWork();
}

TEST(SocketTransport, DoesNotDialAnotherMachinesLoopback) {
  Pair pair({});
  PeerAddress far = pair.peer;
  far.scope = "elsewhere";
  EXPECT_THAT(pair.Refusal(far), IsError(Code::kFailedPrecondition, "--peer-listen"));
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
  EXPECT_THAT(pair.Refusal(pair.peer), IsError(Code::kUnavailable, "has gone"));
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
  EXPECT_THAT(pair.sender->fallbacks(), testing::Contains(testing::HasSubstr("using gRPC")));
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
  EXPECT_FALSE(pair.Refusal(wrong).ok());  // By now both ends have seen the link close.
  EXPECT_EQ(pair.sender->done(), 1U);
  arrival.reset();
  WL_EXPECT_OK(pair.sender->AwaitDone(100));
}

TEST(SocketTransport, SurvivesGarbageOnItsPort) {
  for (const bool tls : {false, true}) {
    Pair pair({.tls = tls, .shared_memory = false});
    const Descriptor client(socket(AF_INET, SOCK_STREAM, 0));
    const sockaddr_in address{.sin_family = AF_INET,
                              .sin_port = htons(NetworkAddress::Parse(pair.peer.network)->port),
                              .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ASSERT_EQ(connect(client.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
              0);
    std::string bytes(4096, '\xfe');
    ASSERT_EQ(send(client.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), 4096);
    while (recv(client.get(), bytes.data(), bytes.size(), 0) > 0) {
    }
    pair.ExpectToWork();
  }
}

TEST(SocketTransport, RefusesGrpcMessagesOutOfTurn) {
  Pair pair({.shared_memory = false});
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::GenericStubCallback stub(
      grpc::CreateCustomChannel(pair.peer.network, grpc::InsecureChannelCredentials(), arguments));
  const auto push = [&](const std::vector<grpc::Slice>& slices, bool with_token = true) {
    grpc::ClientContext call;
    if (with_token) call.AddMetadata(kTokenHeader, pair.peer.token);
    call.AddMetadata(kLoadHeader, "7");
    const grpc::ByteBuffer request(slices.data(), slices.size());
    grpc::ByteBuffer reply;
    std::promise<grpc::StatusCode> code;
    stub.UnaryCall(&call, kPushMethod, {}, &request, &reply,
                   [&](const grpc::Status& status) { code.set_value(status.error_code()); });
    return code.get_future().get();
  };
  const grpc::Slice junk(std::string("junk"));
  EXPECT_EQ(push({junk}, /*with_token=*/false), grpc::UNAUTHENTICATED);
  EXPECT_EQ(push({junk}), grpc::DATA_LOSS);
  for (const auto kind : {PushHeader::kAsk, PushHeader::kGrantedPayload, PushHeader::kEagerPayload,
                          PushHeader::kCredit}) {
    EXPECT_EQ(push({PushHeader{.kind = kind}.ToSlice(), junk}), grpc::DATA_LOSS);
  }
  pair.ExpectToWork();
}

TEST(SocketTransport, RefusesALocalPeerThatCouldMakeItFault) {
  using Packet = ShmPacket;
  Pair pair({});
  const auto offer = [&](int fd, uint64_t bytes, const Packet& message,
                         size_t size = sizeof(Packet)) {
    const Descriptor socket = ConnectToLocalPeer(pair.peer.socket).value();
    Packet packet{.kind = Packet::kHello, .id = 7, .bytes = bytes};
    std::memcpy(packet.label.data(), pair.peer.token.data(), kSecretLength);
    send(socket.get(), &packet, sizeof(packet), MSG_NOSIGNAL);
    WL_EXPECT_OK(SendDescriptor(socket.get(), fd));
    send(socket.get(), &message, size, MSG_NOSIGNAL);
    pollfd answer{socket.get(), POLLIN};
    while (poll(&answer, 1, -1) < 0 || recv(socket.get(), &packet, sizeof(packet), 0) < 0) {
    }
    return packet.kind;
  };
  Fallbacks fallbacks;
  const PortMemory sealed = NewSharedPortMemory(kMiB, fallbacks).value();
  const Descriptor unsealed(memfd_create("test", 0));
  ASSERT_EQ(ftruncate(unsealed.get(), kMiB), 0);
  const Packet fine{.kind = Packet::kMessage, .bytes = 1};
  EXPECT_EQ(offer(unsealed.get(), kMiB, fine), Packet::kCannotMap);
  EXPECT_EQ(offer(sealed.fd, 2 * kMiB, fine), Packet::kCannotMap);
  EXPECT_EQ(offer(sealed.fd, UINT64_MAX, fine), Packet::kCannotMap);
  EXPECT_EQ(offer(sealed.fd, kMiB, fine, 5), Packet::kNonsense);
  for (const uint64_t offset : {kMiB - 1, kMiB + 1, UINT64_MAX}) {
    EXPECT_EQ(offer(sealed.fd, kMiB, {.kind = Packet::kMessage, .offset = offset, .bytes = 2}),
              Packet::kNonsense);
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
