#include "transport/tcp/message_stream.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <new>
#include <optional>
#include <utility>

#include "absl/base/no_destructor.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/units.h"

namespace weightlift {
namespace {

constexpr uint64_t kLongestMessage = 2 * kGiB;

// A client shows no certificate, so one context serves all.
const absl::StatusOr<TlsContext>& DiallingContext() {
  static const absl::NoDestructor context([]() -> absl::StatusOr<TlsContext> {
    WL_ASSIGN_OR_RETURN(const TlsIdentity identity, TlsIdentity::New());
    return NewTlsContext(identity);
  }());
  return *context;
}

}  // namespace

absl::StatusOr<std::unique_ptr<MessageStream>> MessageStream::Dial(
    std::string_view address, const std::stop_token& stop, std::atomic<uint64_t>* received) {
  const std::optional<PeerAddress> peer = PeerAddress::Parse(address);
  if (!peer.has_value()) return absl::InvalidArgumentError("the address is malformed");
  WL_ASSIGN_OR_RETURN(const NetworkAddress where, NetworkAddress::Parse(peer->network));
  WL_ASSIGN_OR_RETURN(const TlsContext tls, peer->pin.empty() ? TlsContext() : DiallingContext());
  WL_ASSIGN_OR_RETURN(std::shared_ptr<Waker> waker, NewWaker());
  sigset_t broken_pipe;
  sigemptyset(&broken_pipe);
  sigaddset(&broken_pipe, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
  std::unique_ptr<MessageStream> stream(new MessageStream(std::move(waker), stop));
  stream->received_ = received;
  WL_RETURN_IF_ERROR(stream->stream_.Dial(where, tls, peer->pin));
  WL_RETURN_IF_ERROR(stream->Write(std::as_bytes(std::span(peer->token))));
  std::byte admitted{};
  WL_RETURN_IF_ERROR(stream->Read({&admitted, 1}));
  if (admitted != std::byte{1}) return absl::PermissionDeniedError("it has another token");
  return stream;
}

absl::Status MessageStream::Await(int events, absl::Time since) const {
  if (SteadyNow() > since + kPeerTimeout) return absl::UnavailableError("it does not answer");
  return stream_.Wait(events, since + kPeerTimeout);
}

absl::Status MessageStream::Write(std::span<const std::byte> bytes) {
  for (absl::Time moved = SteadyNow(); !bytes.empty();) {
    WL_ASSIGN_OR_RETURN(const size_t count, stream_.Write(bytes));
    bytes = bytes.subspan(count);
    if (count > 0) moved = SteadyNow();
    if (count == 0 || stop_.stop_requested()) WL_RETURN_IF_ERROR(Await(POLLOUT, moved));
  }
  return absl::OkStatus();
}

absl::Status MessageStream::Read(std::span<std::byte> into) {
  for (absl::Time moved = SteadyNow(); !into.empty();) {
    WL_ASSIGN_OR_RETURN(const size_t count, stream_.Read(into));
    into = into.subspan(count);
    if (received_ != nullptr) *received_ += count;
    if (count > 0) moved = SteadyNow();
    if (count == 0 || stop_.stop_requested()) WL_RETURN_IF_ERROR(Await(POLLIN, moved));
  }
  return absl::OkStatus();
}

absl::Status MessageStream::Send(std::string_view message, std::span<const std::byte> payload) {
  const uint64_t size = message.size();
  std::string frame(reinterpret_cast<const char*>(&size), sizeof(size));
  frame += message;
  stream_.Cork(!payload.empty());
  WL_RETURN_IF_ERROR(Write(std::as_bytes(std::span(frame))));
  WL_RETURN_IF_ERROR(Write(payload));
  if (!payload.empty()) stream_.Cork(false);
  return absl::OkStatus();
}

absl::StatusOr<std::string> MessageStream::Receive() {
  uint64_t size = 0;
  WL_RETURN_IF_ERROR(Read(std::as_writable_bytes(std::span(&size, 1))));
  if (size > kLongestMessage) return absl::DataLossError("a message is garbled");
  std::string message(size, '\0');
  WL_RETURN_IF_ERROR(Read(std::as_writable_bytes(std::span(message))));
  return message;
}

absl::StatusOr<MessageServer> MessageServer::Start(const std::string& ip, bool tls,
                                                   Handler handler) {
  PeerAddress own = {.token = NewSecret()};
  TlsContext context;
  if (tls) {
    WL_ASSIGN_OR_RETURN(const TlsIdentity identity, TlsIdentity::New());
    WL_ASSIGN_OR_RETURN(context, NewTlsContext(identity));
    own.pin = PinOf(identity.certificate);
  }
  auto serve = [token = own.token, context, handler = std::move(handler)](
                   Descriptor socket, std::atomic<bool>& admitted, const std::stop_token& stop) {
    absl::StatusOr<std::shared_ptr<Waker>> waker = NewWaker();
    if (!waker.ok()) return;
    MessageStream stream(*std::move(waker), stop);
    std::string shown(token.size(), '\0');
    if (!stream.stream_.Accept(std::move(socket), context).ok() ||
        !stream.Read(std::as_writable_bytes(std::span(shown))).ok())
      return;
    admitted = IsSameSecret(shown, token);
    const std::byte answer{admitted.load()};
    if (!stream.Write({&answer, 1}).ok() || !admitted) return;
    try {
      handler(stream);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the caller finds its
                                       // connection closed.
    }
  };
  MessageServer server;
  WL_ASSIGN_OR_RETURN(server.acceptor_, Acceptor::Start({.host = ip}, std::move(serve)));
  own.network = NetworkAddress{ip, server.acceptor_->port()}.ToString();
  server.address_ = own.Serialize();
  return server;
}

}  // namespace weightlift
