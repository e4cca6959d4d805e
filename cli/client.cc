#include "cli/client.h"

#include <atomic>
#include <random>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/console.h"
#include "cli/load_events.h"
#include "cli/report_output.h"
#include "cli/request.h"
#include "cli/signals.h"
#include "cli/status_output.h"
#include "cli/trace_file.h"
#include "loader/plan/spec.h"
#include "loader/request/request.h"
#include "loader/storage/address.h"
#include "monitor/log_subject.h"
#include "transport/grpc/client.h"

namespace weightlift {
namespace {

absl::StatusOr<CoordinatorClient> ClientFrom(const Flags& flags) {
  WL_ASSIGN_OR_RETURN(Endpoint endpoint, DialingEndpoint(flags.coordinator, flags.security));
  return CoordinatorClient(std::move(endpoint));
}

// For a LoadRequest or a PlanRequest.
template <typename Request>
absl::StatusOr<Request> RequestFrom(const Flags& flags) {
  if (flags.hosts == 0 && flags.workers.empty()) {
    return absl::InvalidArgumentError("--coordinator needs --hosts N or --workers");
  }
  Request request;
  WL_ASSIGN_OR_RETURN(*request.mutable_spec(), SpecFrom(flags));
  if (IsAddress(flags.checkpoint)) {
    request.mutable_spec()->set_checkpoint(ForProto(flags.given_checkpoint));
    WL_RETURN_IF_ERROR(CheckSpec(request.spec()));  // Refuses one with secrets.
  }
  request.set_hosts(flags.hosts);
  for (const std::string& worker : flags.workers) request.add_workers(Printable(worker));
  if (flags.wait_seconds.has_value()) request.set_wait_seconds(*flags.wait_seconds);
  return request;
}

absl::Status Watch(const CoordinatorClient& client, const v1::LoadRequest& request,
                   LoadEvents& outcome) {
  const CoordinatorClient::Observer observer{
      .on_event = [&](const v1::LoadEvent& event) { outcome.Add(event); },
      .on_lost =
          [&] {
            Warn("lost the coordinator; waiting for it to come back");
            outcome = {};
          }};

  const Waker& waker = CatchSignals();
  absl::Status status;
  std::atomic<bool> done = false;
  std::jthread caller([&](const std::stop_token& stop) {
    status = client.Load(request, observer, stop);
    done = true;
    waker.Wake();
  });
  while (!done && CaughtSignal() == 0) waker.Wait(absl::Hours(1));
  caller.request_stop();
  caller.join();
  return status;
}

absl::Status LoadAndReport(const Flags& flags) {
  WL_ASSIGN_OR_RETURN(const CoordinatorClient client, ClientFrom(flags));
  WL_ASSIGN_OR_RETURN(auto request, RequestFrom<v1::LoadRequest>(flags));
  WL_ASSIGN_OR_RETURN(*request.mutable_name(), NameFrom(flags));
  request.set_name_is_default(flags.name.empty());
  request.set_replace(flags.replace);
  std::random_device random;
  request.set_request_id(absl::StrFormat("%08x%08x%08x", random(), random(), random()));

  WL_ASSIGN_OR_RETURN(TraceFile trace, TraceFile::Open(flags.trace));

  LoadEvents outcome;
  const absl::Status status = Watch(client, request, outcome);
  absl::Status traced = trace.Write(outcome.timelines);
  if (!status.ok() && CaughtSignal() != 0) {
    return absl::CancelledError(absl::StrCat(
        "interrupted; the load goes on until `weightlift cancel ", request.name(), "` ends it"));
  }
  WL_RETURN_IF_ERROR(status);
  const LogSubject subject({.name = request.name(), .version = outcome.model.version()});
  const std::string ready =
      absl::StrCat("version ", outcome.model.version(), " of ", Quote(request.name()), " is ready");
  if (outcome.model.has_report()) {
    outcome.Print(flags.json);
    Say(ready);
    return traced;
  }
  const std::string lost = ready + ", but its report was lost when the coordinator restarted";
  if (flags.digest) return absl::DataLossError(lost + "; load it again for the digests");
  Warn(lost);
  v1::Report report;
  report.set_name(request.name());
  report.set_version(outcome.model.version());
  if (flags.json) PrintJson(report);
  return traced;
}

}  // namespace

int RunClientLoad(const Flags& flags) {
  const int exit_status = Finish(LoadAndReport(flags));
  return exit_status != 0 && CaughtSignal() != 0 ? ExitStatusOfSignal(CaughtSignal()) : exit_status;
}

absl::Status RunClientPlan(const Flags& flags) {
  WL_ASSIGN_OR_RETURN(const CoordinatorClient client, ClientFrom(flags));
  WL_ASSIGN_OR_RETURN(const auto request, RequestFrom<v1::PlanRequest>(flags));
  WL_ASSIGN_OR_RETURN(const v1::Report report, client.Plan(request));
  PrintPlan(report, flags.json);
  return absl::OkStatus();
}

absl::Status RunStatus(const Flags& flags) {
  WL_ASSIGN_OR_RETURN(const CoordinatorClient client, ClientFrom(flags));
  WL_ASSIGN_OR_RETURN(const v1::ListResponse list, client.List());
  if (flags.json) {
    PrintJson(list);
  } else {
    PrintStatus(list);
  }
  return absl::OkStatus();
}

absl::Status RunCancel(const Flags& flags) {
  WL_ASSIGN_OR_RETURN(const CoordinatorClient client, ClientFrom(flags));
  WL_RETURN_IF_ERROR(client.Cancel(Printable(flags.name)).status());
  Print(absl::StrCat("Cancelled the load of ", Quote(flags.name), ".\n"));
  return absl::OkStatus();
}

absl::Status RunUnload(const Flags& flags) {
  WL_ASSIGN_OR_RETURN(const CoordinatorClient client, ClientFrom(flags));
  WL_ASSIGN_OR_RETURN(const v1::Model model, client.Unload(Printable(flags.name)));
  const Holdings held = HoldingsOf(model);
  Print(absl::StrCat("Unloaded ", Quote(flags.name), ".",
                     held.clients == 0
                         ? ""
                         : absl::StrCat(" ", FormatBytes(held.bytes), " stays held by ",
                                        Count(held.clients, "attached program"), "."),
                     "\n"));
  return absl::OkStatus();
}

}  // namespace weightlift
