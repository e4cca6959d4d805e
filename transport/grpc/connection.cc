#include "transport/grpc/connection.h"

#include <fcntl.h>
#include <grpcpp/create_channel_posix.h>

#include <cerrno>

#include "base/status.h"
#include "base/text.h"
#include "transport/grpc/loopback.h"
#include "transport/grpc/pinned_tls.h"

namespace weightlift {
namespace {

std::shared_ptr<grpc::ChannelCredentials> CredentialsFor(const Endpoint& endpoint) {
  if (!endpoint.tls) return grpc::InsecureChannelCredentials();
  if (!endpoint.pin.empty()) {
    return PinnedCredentials({.key = endpoint.key, .certificate = endpoint.certificate},
                             endpoint.pin);
  }
  return grpc::SslCredentials({.pem_root_certs = endpoint.authority,
                               .pem_private_key = endpoint.key,
                               .pem_cert_chain = endpoint.certificate});
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::Channel>> Dial(const Endpoint& endpoint,
                                                    const std::stop_token& stop,
                                                    absl::Duration timeout) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);  // A proxy is for leaving the cluster.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepAliveMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepAliveMs);
  arguments.SetInt("grpc.http2.ping_timeout_ms", kKeepAliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetMaxReceiveMessageSize(-1);
  if (endpoint.tls && !endpoint.tls_name.empty()) {
    arguments.SetSslTargetNameOverride(endpoint.tls_name);
  }
  if (!endpoint.tls && endpoint.token.empty() && !endpoint.insecure) {
    // gRPC gets the very connection that was checked, and never makes another on this channel.
    WL_ASSIGN_OR_RETURN(const Descriptor checked,
                        ConnectIfLoopback(endpoint.address, timeout, stop));
    if (checked.valid()) {
      const int fd = fcntl(checked.get(), F_DUPFD_CLOEXEC, 0);
      if (fd < 0) return absl::UnavailableError("cannot connect: " + ErrnoText(errno));
      return grpc::CreateCustomInsecureChannelFromFd(endpoint.address.ToString(), fd, arguments);
    }
  }
  // Spelled out, or a host named "unix" or "dns" would be taken for a scheme.
  return grpc::CreateCustomChannel("dns:///" + endpoint.address.ToString(),
                                   CredentialsFor(endpoint), arguments);
}

std::unique_ptr<grpc::ClientContext> NewCall(const Endpoint& endpoint) {
  auto call = std::make_unique<grpc::ClientContext>();
  if (!endpoint.token.empty()) call->AddMetadata("authorization", "Bearer " + endpoint.token);
  return call;
}

bool WasAnswered(const grpc::ClientContext& call) {
  return call.GetServerTrailingMetadata().contains(kAnsweredTrailer);
}

grpc::Status ToGrpc(const absl::Status& status) {
  // The message travels in a header, three bytes for each that is not ASCII, and clients refuse
  // headers over 8 KiB.
  return {static_cast<grpc::StatusCode>(status.code()),
          Printable(status.message().substr(0, 2000))};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace weightlift
