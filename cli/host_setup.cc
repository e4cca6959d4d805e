#include "cli/host_setup.h"

#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/console.h"
#include "cli/request.h"
#include "transport/socket_transport.h"

namespace weightlift {

absl::StatusOr<std::optional<uint32_t>> HostIndexFrom(const Flags& flags) {
  if (flags.host_index.has_value()) return flags.host_index;
  for (const char* variable : {"JOB_COMPLETION_INDEX", "SLURM_PROCID"}) {
    const std::string text = EnvironmentVariable(variable);
    if (text.empty()) continue;
    if (uint32_t index = 0; absl::SimpleAtoi(text, &index)) return index;
    return absl::InvalidArgumentError(
        absl::StrCat(variable, " is ", Quote(text), ", not a host index; give --host-index"));
  }
  return std::nullopt;
}

absl::StatusOr<std::vector<DeviceInfo>> OwnDevices(const Flags& flags) {
  WL_ASSIGN_OR_RETURN(const DeviceSpec spec, DevicesFrom(flags, /*aloud=*/true));
  WL_ASSIGN_OR_RETURN(const std::vector<DeviceInfo> visible, ListDevices(spec));
  WL_ASSIGN_OR_RETURN(const auto shares,
                      DivideDevices({{.count = spec.count, .devices = visible}}));
  return Pick(visible, shares.front());
}

absl::StatusOr<std::optional<NetworkAddress>> AddressFlag(std::string_view flag,
                                                          const std::string& text) {
  if (text.empty()) return std::nullopt;
  const absl::StatusOr<NetworkAddress> address = NetworkAddress::Parse(text);
  if (!address.ok()) return Annotate(address.status(), flag);
  return *address;
}

void WarnIfOpen(const Endpoint& listening, std::string_view what) {
  if (!listening.insecure || listening.IsGuarded()) return;
  if (!listening.address.IsLoopback()) {
    Warn(absl::StrCat("--insecure: anyone on the network can ", what));
  } else if (listening.token.empty()) {
    Warn(absl::StrCat("--insecure: any user of this machine can ", what));
  }
}

absl::StatusOr<std::unique_ptr<Transport>> OpenTransport(const Flags& flags,
                                                         const Endpoint& coordinator) {
  SocketTransportOptions options{
      .landmark = coordinator.address, .tls = coordinator.tls, .log = Say};
  WL_ASSIGN_OR_RETURN(options.listen, AddressFlag("--peer-listen", flags.peer_listen));
  WL_ASSIGN_OR_RETURN(options.advertise, AddressFlag("--peer-address", flags.peer_address));
  // A coordinator that is beyond loopback without TLS was given --insecure itself.
  if (options.listen.has_value() && !options.listen->IsLoopback() && !options.tls &&
      coordinator.address.IsLoopback() && !flags.security.insecure) {
    return absl::InvalidArgumentError(
        absl::StrCat("--peer-listen ", options.listen->ToString(),
                     " is not loopback, which needs TLS to the coordinator (--tls-ca or --tls); or "
                     "pass --insecure"));
  }
  return NewSocketTransport(std::move(options));
}

}  // namespace weightlift
