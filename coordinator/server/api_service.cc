#include <utility>

#include "base/status.h"
#include "coordinator/listing.h"
#include "coordinator/load/model_view.h"
#include "coordinator/server/follow.h"
#include "coordinator/server/services.h"
#include "loader/plan/spec.h"
#include "transport/grpc/connection.h"
#include "weightlift/v1/coordinator.grpc.pb.h"

namespace weightlift {
namespace {

using grpc::ServerContext;
using Events = grpc::ServerWriter<v1::LoadEvent>;
using Ticket = Coordinator::Ticket;

// The gRPC handlers of weightlift.v1.Coordinator.
class ApiService final : public v1::Coordinator::Service {
 public:
  ApiService(CoordinatorRuntime& runtime, const ListeningPort& port)
      : runtime_(runtime), port_(port) {}

  grpc::Status Plan(ServerContext* call, const v1::PlanRequest* request,
                    v1::Report* report) override {
    v1::Model model;
    const grpc::Status status = Conclude(
        *call, model, [&](Coordinator& c, absl::Time now) { return c.SubmitPlan(*request, now); });
    *report = std::move(*model.mutable_report());
    return status.ok() ? ToGrpc(FromError(model.error())) : status;
  }

  grpc::Status Load(ServerContext* call, const v1::LoadRequest* request, Events* events) override {
    return Stream(*call, *events,
                  [&](Coordinator& c, absl::Time now) { return c.Submit(*request, now); });
  }

  grpc::Status Watch(ServerContext* call, const v1::ModelRequest* request,
                     Events* events) override {
    return Stream(*call, *events, [&](Coordinator& c, absl::Time /*now*/) {
      return FindModel(c, *request, Prefer::kLatest);
    });
  }

  grpc::Status Get(ServerContext* call, const v1::ModelRequest* request,
                   v1::Model* model) override {
    return ToGrpc(Begin(*call, [&](Coordinator& c, absl::Time /*now*/) {
                    absl::StatusOr<Ticket> ticket = FindModel(c, *request, Prefer::kResident);
                    if (ticket.ok()) *model = ViewWithReport(**ticket, c.fleet());
                    return ticket;
                  }).status());
  }

  grpc::Status List(ServerContext* call, const v1::ListRequest* /*request*/,
                    v1::ListResponse* list) override {
    const absl::Status admitted = Admit(*call);
    if (admitted.ok()) runtime_.Look([&](const Coordinator& c) { *list = ListAll(c); });
    return ToGrpc(admitted);
  }

  grpc::Status Cancel(ServerContext* call, const v1::NameRequest* request,
                      v1::Model* model) override {
    return Conclude(*call, *model, [&](Coordinator& c, absl::Time now) {
      return c.Cancel(request->name(), absl::CancelledError("the load was cancelled"), now);
    });
  }

  grpc::Status Unload(ServerContext* call, const v1::NameRequest* request,
                      v1::Model* model) override {
    return Conclude(*call, *model,
                    [&](Coordinator& c, absl::Time now) { return c.Unload(request->name(), now); });
  }

 private:
  using Action = absl::FunctionRef<absl::StatusOr<Ticket>(Coordinator&, absl::Time)>;

  absl::Status Admit(ServerContext& call) const {
    WL_RETURN_IF_ERROR(port_.Authenticate(call));
    runtime_.AwaitReturningWorkers();
    return absl::OkStatus();
  }

  absl::StatusOr<Ticket> Begin(ServerContext& call, Action action) {
    WL_RETURN_IF_ERROR(Admit(call));
    absl::StatusOr<Ticket> ticket;
    runtime_.Act(
        [&](Coordinator& coordinator, absl::Time now) { ticket = action(coordinator, now); });
    return ticket;
  }

  grpc::Status Stream(ServerContext& call, Events& events, Action action) {
    absl::StatusOr<Ticket> ticket = Begin(call, action);
    if (!ticket.ok()) return ToGrpc(ticket.status());
    return ToGrpc(StreamLoad(
        runtime_, *std::move(ticket), [&] { return call.IsCancelled(); },
        [&](const v1::LoadEvent& event) { return events.Write(event); }));
  }

  grpc::Status Conclude(ServerContext& call, v1::Model& model, Action action) {
    const absl::StatusOr<Ticket> ticket = Begin(call, action);
    if (!ticket.ok()) return ToGrpc(ticket.status());
    absl::StatusOr<v1::Model> ended =
        AwaitEnd(runtime_, *ticket, [&] { return call.IsCancelled(); });
    if (!ended.ok()) return ToGrpc(ended.status());
    model = *std::move(ended);
    return grpc::Status::OK;
  }

  CoordinatorRuntime& runtime_;
  const ListeningPort& port_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewApiService(CoordinatorRuntime& runtime,
                                             const ListeningPort& port) {
  return std::make_unique<ApiService>(runtime, port);
}

}  // namespace weightlift
