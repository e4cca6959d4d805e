#include "job/grpc/job_server.h"

#include <chrono>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "coordinator/load/model_view.h"
#include "coordinator/server/services.h"
#include "transport/grpc/listening_port.h"

namespace weightlift {
namespace {

// The workers have only just agreed to start.
constexpr uint32_t kWaitSeconds = 20;

class GrpcJobServer final : public JobServer {
 public:
  explicit GrpcJobServer(Endpoint endpoint) : port_(std::move(endpoint)) {}
  ~GrpcJobServer() override { HangUp(); }

  absl::Status Listen() {
    grpc::ServerBuilder builder;
    port_.AddTo(builder);
    server_ = builder.RegisterService(fleet_.get()).BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(absl::StrCat("cannot listen on ", port_.address().host));
    }
    return absl::OkStatus();
  }

  NetworkAddress address() const override { return port_.address(); }

  void Admit(std::set<std::string> pins) override { port_.SetClientPins(std::move(pins)); }

  absl::StatusOr<v1::Report> Conduct(v1::LoadRequest request, internal::Boxes boxes,
                                     const std::stop_token& stop) override {
    const absl::Cleanup hang_up = [&] { HangUp(); };
    request.set_wait_seconds(kWaitSeconds);
    absl::StatusOr<Coordinator::Ticket> ticket;
    runtime_.Act([&](Coordinator& coordinator, absl::Time now) {
      ticket = coordinator.SubmitBoxes(request, std::move(boxes), now);
    });
    WL_RETURN_IF_ERROR(ticket.status());
    const std::stop_callback on_stop(stop, [&] {
      runtime_.Act([&](Coordinator& coordinator, absl::Time now) {
        coordinator.Cancel(request.name(), absl::CancelledError("interrupted"), now).IgnoreError();
      });
    });

    absl::StatusOr<v1::Report> outcome;
    const auto is_over = [&](const Coordinator& coordinator) {
      const Load& load = (*ticket)->load;
      if (load.phase() == Load::Phase::kResident || load.phase() == Load::Phase::kEnded) {
        const absl::Status result = ResultOf(ViewOf(**ticket, coordinator.fleet()));
        outcome = result.ok() ? absl::StatusOr<v1::Report>(load.report()) : result;
        return true;
      }
      // No replacement can come for a process of a group.
      for (uint32_t host = 0; load.can_replace_ranks() && host < load.ranks().size(); ++host) {
        if (!load.ranks()[host].missing()) continue;
        outcome = Annotate(load.ranks()[host].why_missing, load.ranks().LabelOf(host));
        return true;
      }
      return false;
    };
    while (!runtime_.Await(absl::Minutes(1), is_over)) {
    }
    return outcome;
  }

 private:
  void HangUp() {
    port_.SetClientPins({});  // Calls may still be waiting for them.
    runtime_.CloseAll();
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
  }

  ListeningPort port_;
  CoordinatorRuntime runtime_{{.reconnect = {}, .release = absl::Milliseconds(500), .news = {}},
                              [](std::string_view /*line*/) {}};
  const std::unique_ptr<grpc::Service> fleet_ = NewFleetService(runtime_, port_);
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<JobServer>> JobServer::Start(Endpoint endpoint) {
  auto server = std::make_unique<GrpcJobServer>(std::move(endpoint));
  WL_RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace weightlift
