#include "cli/one_shot_setup.h"

#include <google/protobuf/text_format.h>
#include <netdb.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <random>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/child.h"
#include "cli/host_setup.h"
#include "cli/request.h"
#include "coordinator/load/requests.h"
#include "job/grpc/membership.h"
#include "loader/request/request.h"

namespace weightlift {
namespace {

absl::StatusOr<uint32_t> CheckedIndex(const Flags& flags) {
  if (flags.hosts == 0) return absl::InvalidArgumentError("a host of a job needs --hosts N");
  WL_ASSIGN_OR_RETURN(const std::optional<uint32_t> index, HostIndexFrom(flags));
  if (!index.has_value() && flags.hosts > 1) {
    return absl::InvalidArgumentError(
        "with --devices or a command, this is a host of a job and needs an index: give "
        "--host-index, or set JOB_COMPLETION_INDEX or SLURM_PROCID");
  }
  if (index.value_or(0) < flags.hosts) return index.value_or(0);
  return absl::InvalidArgumentError(absl::StrCat("the host index is ", *index, ", but --hosts ",
                                                 flags.hosts, " allows only 0 to ",
                                                 flags.hosts - 1));
}

absl::StatusOr<v1::LoadRequest> JobRequestFrom(const Flags& flags) {
  v1::LoadRequest request;
  WL_ASSIGN_OR_RETURN(*request.mutable_spec(), SpecFrom(flags));
  WL_ASSIGN_OR_RETURN(*request.mutable_name(), NameFrom(flags));
  for (uint32_t host = 0; host < flags.hosts; ++host) {
    request.add_workers(absl::StrCat("host-", host));
  }
  // Even host 0's own worker takes a moment to join.
  if (flags.wait_seconds.has_value()) request.set_wait_seconds(std::max(*flags.wait_seconds, 1U));
  WL_RETURN_IF_ERROR(CheckRequest(request));
  return request;
}

// By reflection, so that no later option is forgotten.
void ListOptions(const v1::LoadRequest& request, internal::HeartbeatRequest& heartbeat) {
  auto& options = *heartbeat.mutable_options();
  options["--hosts"] = absl::StrCat(request.workers_size());
  options["--name"] = Quote(request.name());
  const v1::LoadSpec& spec = request.spec();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  v1::LoadSpec::GetReflection()->ListFields(spec, &fields);
  for (const google::protobuf::FieldDescriptor* field : fields) {
    std::string value;
    google::protobuf::TextFormat::PrintFieldValueToString(spec, field, -1, &value);
    std::string name = absl::StrCat("--", absl::StrReplaceAll(field->name(), {{"_", "-"}}));
    if (name == "--trace") continue;  // Only that of host 0 counts.
    if (name == "--rules") {
      value = absl::StrFormat("a file of rules %016x", XXH3_64bits(value.data(), value.size()));
    }
    if (name == "--rules" || name == "--preset") name = "--layout";
    options[name == "--checkpoint" ? "the checkpoint" : name] = value;
  }
}

// Slurm lists them for all nodes, as in "8(x2),4". 0 if it does not say.
uint32_t SlurmTasksHere() {
  uint32_t node = 0;
  if (!absl::SimpleAtoi(EnvironmentVariable("SLURM_NODEID"), &node)) return 0;
  const std::string list = EnvironmentVariable("SLURM_STEP_TASKS_PER_NODE");
  for (const std::string_view item : absl::StrSplit(list, ',')) {
    const std::vector<std::string_view> numbers =
        absl::StrSplit(item, absl::ByAnyChar("(x)"), absl::SkipEmpty());
    uint32_t tasks = 0;
    uint32_t nodes = 1;
    if (numbers.empty() || !absl::SimpleAtoi(numbers[0], &tasks)) return 0;
    if (numbers.size() > 1 && !absl::SimpleAtoi(numbers[1], &nodes)) return 0;
    if (node < nodes) return tasks;
    node -= nodes;
  }
  return 0;
}

bool SlurmGivesEachTaskItsGpus() {
  const auto has = [](const char* variable, std::string_view word) {
    const std::string value = EnvironmentVariable(variable);
    return !value.empty() && absl::StrContains(value, word) && !absl::StrContains(value, "none");
  };
  return has("SLURM_GPUS_PER_TASK", "") || has("SLURM_GPU_BIND", "") ||
         has("SLURM_TRES_BIND", "gpu") || has("SLURM_TRES_PER_TASK", "gpu");
}

// The tasks of one machine divide the GPUs that they all see. Should two still end up with the
// same one, the coordinator refuses the load.
absl::StatusOr<std::vector<DeviceInfo>> ShareOfDevices(const Flags& flags, const DeviceSpec& spec) {
  WL_ASSIGN_OR_RETURN(const std::vector<DeviceInfo> visible, ListDevices(spec));
  uint32_t tasks = SlurmTasksHere();
  uint32_t own = 0;
  if (!absl::SimpleAtoi(EnvironmentVariable("SLURM_LOCALID"), &own) || own >= tasks ||
      tasks > flags.hosts || flags.host_index.has_value() || visible.size() == 1 ||
      SlurmGivesEachTaskItsGpus()) {
    tasks = 1;
    own = 0;
  }
  WL_ASSIGN_OR_RETURN(const auto shares, DivideDevices(std::vector<DeviceOffer>(
                                             tasks, {.count = spec.count, .devices = visible})));
  return Pick(visible, shares[own]);
}

absl::Status SetEndpoints(const Flags& flags, HostRole& role) {
  WL_ASSIGN_OR_RETURN(role.coordinator, DialingEndpoint(flags.coordinator, flags.security));
  const NetworkAddress& given = role.coordinator.address;
  if (given.port == 0) return absl::InvalidArgumentError("--coordinator needs a port other than 0");
  // The token admits it, and so the one certificate need be good only for a server.
  if (!role.coordinator.token.empty()) {
    role.coordinator.certificate.clear();
    role.coordinator.key.clear();
  }
  role.dialed = role.coordinator;

  WL_ASSIGN_OR_RETURN(const auto chosen, AddressFlag("--listen", flags.job_listen));
  if (chosen.has_value() && chosen->port == 0) {
    return absl::InvalidArgumentError("--listen needs a port other than 0");
  }
  const NetworkAddress listen = chosen.value_or(
      given.IsLoopback() ? given : NetworkAddress{.host = "::", .port = given.port});
  absl::StatusOr<Endpoint> listening = ListeningEndpoint(listen.ToString(), flags.security);
  // The others would otherwise wait for a host 0 that has refused the very same flags.
  if (!listening.ok() && (role.index() == 0 || !role.coordinator.tls)) {
    return Annotate(listening.status(), "host 0");
  }
  if (role.index() != 0) return absl::OkStatus();
  role.listening = *std::move(listening);
  role.dialed.tls_name = given.host;
  role.dialed.address = listen;
  if (listen.host == "::" || listen.host == "0.0.0.0") role.dialed.address.host = "127.0.0.1";
  return absl::OkStatus();
}

bool ResolvesToLoopback(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) return false;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  std::array<char, NI_MAXHOST> ip{};
  return getnameinfo(found->ai_addr, found->ai_addrlen, ip.data(), ip.size(), nullptr, 0,
                     NI_NUMERICHOST) == 0 &&
         NetworkAddress{.host = ip.data()}.IsLoopback();
}

}  // namespace

absl::StatusOr<HostRole> RoleFrom(const Flags& flags) {
  HostRole role;
  WL_ASSIGN_OR_RETURN(const uint32_t index, CheckedIndex(flags));
  std::random_device random;
  role.heartbeat.set_index(index);
  role.heartbeat.set_process(uint64_t{random()} << 32 | random());
  role.heartbeat.set_label(absl::StrCat("host ", index, " on ", Printable(HostName())));
  WL_ASSIGN_OR_RETURN(role.request, JobRequestFrom(flags));
  ListOptions(role.request, role.heartbeat);
  if (!flags.job_id.empty()) {
    WL_RETURN_IF_ERROR(CheckName("job id", flags.job_id));
    (*role.heartbeat.mutable_options())[Membership::kJobId] = Quote(flags.job_id);
  }
  if (!flags.command.empty()) WL_RETURN_IF_ERROR(CheckProgram(flags.command.front()));
  WL_RETURN_IF_ERROR(SetEndpoints(flags, role));

  WL_ASSIGN_OR_RETURN(const DeviceSpec spec, DevicesFrom(flags, /*aloud=*/true));
  WL_ASSIGN_OR_RETURN(role.devices, ShareOfDevices(flags, spec));
  // A host that finds no GPU must not quietly take host memory while the others take GPUs.
  (*role.heartbeat.mutable_options())["the kind of device"] = DeviceKindName(spec.kind);
  return role;
}

absl::StatusOr<std::unique_ptr<Transport>> OpenHostTransport(Flags flags, const HostRole& role) {
  // Debian and others map a machine's own name to 127.0.1.1, which is no address to give to peers.
  // They reach this machine by that name, though.
  const NetworkAddress& given = role.coordinator.address;
  if (!given.IsLoopback() && flags.peer_address.empty()) {
    WL_ASSIGN_OR_RETURN(const auto listen, AddressFlag("--peer-listen", flags.peer_listen));
    const bool anywhere = !listen.has_value() || listen->host == "::" || listen->host == "0.0.0.0";
    if (anywhere && ResolvesToLoopback(given.host)) {
      if (!listen.has_value()) flags.peer_listen = "[::]:0";
      flags.peer_address = NetworkAddress{.host = given.host}.ToString();
    }
  }
  return OpenTransport(flags, role.coordinator);
}

}  // namespace weightlift
