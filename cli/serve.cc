#include "cli/serve.h"

#include <xxhash.h>

#include <csignal>
#include <filesystem>
#include <optional>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "cli/console.h"
#include "cli/request.h"
#include "cli/signals.h"
#include "cli/station.h"
#include "coordinator/requests.h"
#include "coordinator/server/server.h"
#include "loader/any_storage/any_storage.h"
#include "loader/base/machine.h"
#include "loader/base/status.h"
#include "loader/base/text.h"
#include "worker/allowed_storage.h"
#include "worker/link/link.h"
#include "worker/transport/socket_transport.h"

namespace weightlift {
namespace {

const Waker& StartServing() {
  // A log reader that goes away must not take the resident weights with it.
  std::signal(SIGPIPE, SIG_IGN);
  return CatchSignals();
}

// The same after a restart, and different for each worker on a machine.
std::string DefaultWorkerId(const std::string& socket) {
  std::error_code ignored;
  const std::string path = std::filesystem::absolute(socket, ignored).lexically_normal();
  return absl::StrFormat("%s-%06x", HostName(), XXH3_64bits(path.data(), path.size()) & 0xffffff);
}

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

}  // namespace

absl::Status RunCoordinator(const Flags& flags) {
  WL_ASSIGN_OR_RETURN(Endpoint endpoint, ListeningEndpoint(flags.listen, flags.security));
  if (!endpoint.address.IsLoopback() && !endpoint.IsGuarded()) {
    Warn("--insecure: anyone on the network can load and unload, or pose as a worker");
  }
  const Waker& waker = StartServing();
  return RunCoordinatorServer({.endpoint = std::move(endpoint),
                               .timeouts = {.stall = flags.stall_timeout},
                               .log = Say,
                               .await_stop = [&] {
                                 while (CaughtSignal() == 0) waker.Wait(absl::Hours(1));
                               }});
}

absl::Status RunWorker(const Flags& flags) {
  WL_ASSIGN_OR_RETURN(Endpoint coordinator, DialingEndpoint(flags.coordinator, flags.security));
  const std::string id = flags.worker_id.empty() ? DefaultWorkerId(flags.socket) : flags.worker_id;
  WL_RETURN_IF_ERROR(CheckName("worker id", id));
  Worker::Options options{.host = {.worker_id = id},
                          .label = absl::StrCat("worker ", id, " on ", Printable(HostName()))};
  options.memory_limit = flags.memory_limit;
  WL_ASSIGN_OR_RETURN(options.host_index, HostIndexFrom(flags));
  WL_ASSIGN_OR_RETURN(auto storage, NewAllowedStorage(NewAnyStorage(), flags.allow));
  WL_ASSIGN_OR_RETURN(const std::vector<DeviceInfo> devices, OwnDevices(flags));

  const Waker& waker = StartServing();
  WL_ASSIGN_OR_RETURN(auto transport, OpenTransport(flags, coordinator));
  WL_ASSIGN_OR_RETURN(
      const Station station,
      Station::Open(std::move(storage), std::move(transport), devices, std::move(options), waker,
                    SocketOptions{.path = flags.socket, .group = flags.socket_group}));
  ServeCoordinator(
      *station.worker, waker,
      {.coordinator = std::move(coordinator), .worker_id = id, .log = Say, .should_stop = [] {
         return CaughtSignal() != 0;
       }});
  ExitSoonWhateverHappens(0);
  return absl::OkStatus();
}

}  // namespace weightlift
