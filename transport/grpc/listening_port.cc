#include "transport/grpc/listening_port.h"

#include <unistd.h>

#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "transport/grpc/connection.h"
#include "transport/grpc/peer_user.h"
#include "transport/tls_identity.h"

namespace weightlift {
namespace {

// Our own calls take no thread. Those of gRPC's reflection service do.
constexpr int kMaxServerThreads = 16;

// gRPC spells it "ipv4:127.0.0.1:PORT" or "ipv6:%5B::1%5D:PORT".
absl::StatusOr<NetworkAddress> CallerAddress(const grpc::CallbackServerContext& call) {
  return NetworkAddress::Parse(
      absl::StrReplaceAll(call.peer(), {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", "["}, {"%5D", "]"}}));
}

}  // namespace

void ListeningPort::AddTo(grpc::ServerBuilder& builder) {
  std::shared_ptr<grpc::ServerCredentials> credentials = grpc::InsecureServerCredentials();
  if (endpoint_.tls) {
    grpc::SslServerCredentialsOptions tls(GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
    tls.pem_key_cert_pairs = {{.private_key = endpoint_.key, .cert_chain = endpoint_.certificate}};
    tls.pem_root_certs = endpoint_.authority;
    if (!endpoint_.authority.empty()) {
      tls.client_certificate_request =
          endpoint_.token.empty() ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                                  : GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY;
    }
    if (endpoint_.pins_clients) {
      // The handshake still proves that the client has the certificate's key.
      tls.client_certificate_request =
          GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_BUT_DONT_VERIFY;
    }
    credentials = grpc::SslServerCredentials(tls);
  }
  builder.AddListeningPort(endpoint_.address.ToString(), credentials, &port_);
  // Else a second server could take the same port, and half of the connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepAliveMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepAliveMs);
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", kKeepAliveMs);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kKeepAliveMs / 2);
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxServerThreads));
}

NetworkAddress ListeningPort::address() const {
  return {.host = endpoint_.address.host, .port = static_cast<uint16_t>(port_)};
}

void ListeningPort::SetClientPins(std::set<std::string> pins) {
  std::unique_lock lock(mutex_);
  if (!pins_.has_value()) pins_ = std::move(pins);
  const std::vector<std::function<void()>> waiting = std::exchange(waiting_, {});
  lock.unlock();
  for (const std::function<void()>& ready : waiting) ready();
}

void ListeningPort::WhenReady(std::function<void()> ready) const {
  std::unique_lock lock(mutex_);
  if (endpoint_.pins_clients && !pins_.has_value()) return waiting_.push_back(std::move(ready));
  lock.unlock();
  ready();
}

absl::Status ListeningPort::Authenticate(grpc::CallbackServerContext& call) const {
  call.AddTrailingMetadata(kAnsweredTrailer, "1");
  if (endpoint_.pins_clients) return CheckPin(call);
  if (endpoint_.token.empty() && endpoint_.authority.empty()) {
    return endpoint_.insecure ? absl::OkStatus() : CheckUser(call);
  }
  // The handshake has verified any certificate that was shown.
  if (!endpoint_.authority.empty() &&
      !call.auth_context()->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME).empty()) {
    return absl::OkStatus();
  }
  const auto header = call.client_metadata().find("authorization");
  if (header == call.client_metadata().end()) {
    return absl::UnauthenticatedError(
        "a token is needed: give --token-file, or send 'authorization: Bearer TOKEN'");
  }
  if (endpoint_.Admits({header->second.data(), header->second.size()})) return absl::OkStatus();
  return absl::UnauthenticatedError("the token is wrong");
}

absl::Status ListeningPort::CheckPin(const grpc::CallbackServerContext& call) const {
  const auto context = call.auth_context();
  const auto shown = context->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME);
  const std::string pin = shown.empty() ? "" : PinOf({shown[0].data(), shown[0].size()});
  const std::scoped_lock lock(mutex_);
  if (!pin.empty() && pins_.has_value() && pins_->contains(pin)) return absl::OkStatus();
  return absl::UnauthenticatedError("the certificate is not one that this job's ranks published");
}

absl::Status ListeningPort::CheckUser(const grpc::CallbackServerContext& call) const {
  const NetworkAddress caller = CallerAddress(call).value_or(NetworkAddress());
  NetworkAddress own = address();
  if (own.host == "localhost") own.host = absl::StrContains(caller.host, ':') ? "::1" : "127.0.0.1";
  const std::optional<uid_t> user = PeerUser(own, caller);
  // Once the caller has gone, another user's connection may have its port.
  if (call.IsCancelled()) return absl::CancelledError("the caller has gone");
  if (user && IsOwnUserOrRoot(*user)) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat(
      "the coordinator admits only its own user (uid ", geteuid(), ") and root, not ",
      user ? absl::StrCat("uid ", *user) : "a user that it cannot identify",
      "; run both as one user, give both the same --token-file, or pass --insecure to both"));
}

}  // namespace weightlift
