#include "coordinator/server/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>

#include <algorithm>
#include <chrono>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "coordinator/server/services.h"
#include "transport/grpc/listening_port.h"

namespace weightlift {
namespace {

bool IsIdle(const Coordinator& coordinator) {
  return std::ranges::none_of(std::views::values(coordinator.registry().all()),
                              [](const auto& entry) {
                                // A successor can recover a load just as well.
                                return (entry->running() && !entry->recovered) ||
                                       entry->load.phase() == Load::Phase::kReleasing;
                              });
}

}  // namespace

absl::Status RunCoordinatorServer(const ServerOptions& options) {
  CoordinatorRuntime runtime(options.timeouts, options.log, options.monitor);
  ListeningPort port(options.endpoint);
  const std::unique_ptr<grpc::Service> api = NewApiService(runtime, port);
  const std::unique_ptr<grpc::Service> fleet = runtime.links().NewService(port);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  port.AddTo(builder);
  builder.RegisterService(api.get()).RegisterService(fleet.get());
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot listen on ", options.endpoint.address.ToString(),
                     ": the port is in use or privileged, or the address is not this machine's"));
  }
  server->GetHealthCheckService()->SetServingStatus("weightlift.v1.Coordinator", true);
  const auto set_readiness = [&](const char* why_not) {
    if (options.monitor != nullptr) {
      options.monitor->SetReadiness(MonitorRole::kCoordinator, why_not);
    }
  };
  set_readiness("");
  options.log(absl::StrCat("listening on ", port.address().ToString()));

  options.await_stop();
  // First, so that no load is taken after a probe has said that none will be.
  runtime.Act([](Coordinator& coordinator, absl::Time now) { coordinator.Drain(now); });
  set_readiness("draining");
  server->GetHealthCheckService()->Shutdown();
  options.log("draining: finishing the running loads");
  while (!runtime.Await(absl::Minutes(1), IsIdle)) {
  }
  // Clients get a while to read their results. Workers would never hang up by themselves.
  runtime.links().CloseAll();
  server->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(10));
  return absl::OkStatus();
}

}  // namespace weightlift
