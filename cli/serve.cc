#include "cli/serve.h"

#include <xxhash.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <functional>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/console.h"
#include "cli/host_setup.h"
#include "cli/job_host.h"
#include "cli/json_log.h"
#include "cli/log_output.h"
#include "cli/signals.h"
#include "coordinator/load/requests.h"
#include "coordinator/server/server.h"
#include "job/update/published_source.h"
#include "loader/storage/address.h"
#include "loader/storage/http/redirect_policy.h"
#include "loader/storage/registry.h"
#include "monitor/start_monitor.h"
#include "worker/access/allowed_addresses.h"
#include "worker/access/allowed_storage.h"
#include "worker/link/link.h"
#include "worker/resident/history_log.h"
#include "worker/resident/share_server.h"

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

// Once the socket is this worker's.
absl::Status KeepVersionNumbers(Worker& worker, const std::string& socket) {
  if (const std::string lasting = LastingHistoryPath(socket); !lasting.empty()) {
    if (const absl::Status kept = worker.KeepHistoryIn(lasting); !kept.ok()) {
      Warn(absl::StrCat(kept.message(), "; set XDG_STATE_HOME so that they outlast a reboot"));
    }
  }
  return worker.KeepHistoryIn(HistoryPathBeside(socket));
}

// Only the addresses among `allow` count.
Source AllowedPublisher(std::vector<std::string> allow, const std::string& publisher) {
  std::erase_if(allow, std::not_fn(IsAddress));
  return PublishedSource(publisher, [allow = std::move(allow)](const std::string& path) {
    const auto covers = [&](const std::string& prefix) {
      return IsUnderAddress(path, ParseAddressPrefix(prefix).value());
    };
    if (std::ranges::any_of(allow, covers)) return absl::OkStatus();
    return absl::PermissionDeniedError(
        absl::StrCat(Printable(path),
                     " is outside what this worker may read; start it with --allow published://, "
                     "or --allow published://IP for one trainer"));
  });
}

}  // namespace

absl::Status RunCoordinator(const Flags& flags) {
  LogInBackground();
  WL_ASSIGN_OR_RETURN(const std::unique_ptr<Monitor> monitor,
                      StartMonitor({.address = flags.metrics,
                                    .role = MonitorRole::kCoordinator,
                                    .log = Say,
                                    .dropped_log_lines = DroppedLogLines}));
  WL_ASSIGN_OR_RETURN(Endpoint endpoint, ListeningEndpoint(flags.listen, flags.security));
  WarnIfOpen(endpoint, "load and unload, or pose as a worker");
  const Waker& waker = StartServing();
  return RunCoordinatorServer({.endpoint = std::move(endpoint),
                               .timeouts = {.stall = flags.stall_timeout},
                               .log = Say,
                               .await_stop =
                                   [&] {
                                     while (CaughtSignal() == 0) waker.Wait(absl::Hours(1));
                                   },
                               .monitor = monitor.get()});
}

absl::Status RunWorker(const Flags& flags) {
  LogInBackground();
  WL_ASSIGN_OR_RETURN(Endpoint coordinator, DialingEndpoint(flags.coordinator, flags.security));
  const std::string id = flags.worker_id.empty() ? DefaultWorkerId(flags.socket) : flags.worker_id;
  WL_RETURN_IF_ERROR(CheckName("worker id", id));
  NameWorkerInLog(id);
  WL_ASSIGN_OR_RETURN(const std::unique_ptr<Monitor> monitor,
                      StartMonitor({.address = flags.metrics,
                                    .role = MonitorRole::kWorker,
                                    .log = Say,
                                    .dropped_log_lines = DroppedLogLines}));
  Worker::Options options{.host = {.worker_id = id, .sharing = Sharing::kShareable},
                          .label = absl::StrCat("worker ", id, " on ", Printable(HostName()))};
  options.memory_limit = flags.memory_limit;
  WL_ASSIGN_OR_RETURN(options.host_index, HostIndexFrom(flags));
  WL_ASSIGN_OR_RETURN(auto storage, NewAllowedStorage(NewAnyStorage(), flags.allow));
  // Never freed, since a read that hangs can outlast the worker.
  ConfineRedirects(new AddressFilter(
      [prefixes = flags.allow](const std::string& url) { return IsRedirectUnder(url, prefixes); }));
  WL_ASSIGN_OR_RETURN(const std::vector<DeviceInfo> devices, OwnDevices(flags));

  const Waker& waker = StartServing();
  WL_ASSIGN_OR_RETURN(auto transport, OpenTransport(flags, coordinator));
  WL_ASSIGN_OR_RETURN(Devices opened, OpenDevices(devices));
  WorkerRuntime runtime(std::move(opened), std::move(transport), std::move(options), waker);
  WL_ASSIGN_OR_RETURN(
      const auto share_server,
      ShareServer::Start(runtime.worker(), {.path = flags.socket, .group = flags.socket_group}));
  WL_RETURN_IF_ERROR(KeepVersionNumbers(runtime.worker(), flags.socket));
  ServeCoordinator(
      runtime.worker(), waker,
      {.coordinator = std::move(coordinator),
       .io = {.source = {.storage = std::move(storage),
                         .of_publisher = std::bind_front(AllowedPublisher, flags.allow)}},
       .worker_id = id,
       .log = Say,
       .should_stop = [] { return CaughtSignal() != 0; },
       .monitor = monitor.get()});
  ExitSoonWhateverHappens(0);
  return absl::OkStatus();
}

}  // namespace weightlift
