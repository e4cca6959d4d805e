#include <functional>
#include <optional>
#include <utility>

#include "coordinator/listing.h"
#include "coordinator/load/model_view.h"
#include "coordinator/server/api_call.h"
#include "coordinator/server/load_follower.h"
#include "coordinator/server/services.h"
#include "loader/plan/spec.h"
#include "weightlift/v1/coordinator.grpc.pb.h"

namespace weightlift {
namespace {

using Context = grpc::CallbackServerContext;
using Unary = grpc::ServerUnaryReactor;
using Events = grpc::ServerWriteReactor<v1::LoadEvent>;
using Ticket = Coordinator::Ticket;
// What a call asks of the coordinator. It gives the load to follow, if there is one.
using Action = std::function<absl::StatusOr<Ticket>(Coordinator&, absl::Time)>;

// The load goes on regardless.
absl::Status Gone() { return absl::CancelledError("the client has gone"); }

// A call that sends a load's events, and ends with its result.
class StreamingCall final : public ApiCall<Events> {
 public:
  StreamingCall(Context& context, UnreadReplies& unread, Action action)
      : ApiCall(context, unread), action_(std::move(action)) {}

  void OnWriteDone(bool ok) override {
    const std::scoped_lock lock(mutex_);
    NoteUnread(0);
    ok ? WriteNext() : End(Gone());
  }

 protected:
  void Step(Coordinator& coordinator, absl::Time now) override {
    if (!events_.has_value()) {
      absl::StatusOr<Ticket> ticket = action_(coordinator, now);
      if (!ticket.ok()) return End(ticket.status());
      events_.emplace(*std::move(ticket));
      return;  // The runtime advances first.
    }
    if (IsGone()) return End(Gone());
    events_->Update(coordinator, now);
    WriteNext();
  }

 private:
  void WriteNext() {
    event_ = events_->Next();
    if (event_.has_value()) {
      NoteUnread(event_->ByteSizeLong() + 1);
      StartWrite(&*event_);
    } else if (events_->result().has_value()) {
      End(*events_->result());
    }
  }

  const Action action_;
  std::optional<LoadFollower> events_;
  std::optional<v1::LoadEvent> event_;  // The one being written.
};

// A call with one reply. If its action gives a load, that waits until the load has settled.
class UnaryCall final : public ApiCall<Unary> {
 public:
  // Fills in the reply from the model and its report, and gives the call's status.
  using Conclusion = std::function<absl::Status(v1::Model)>;

  UnaryCall(Context& context, UnreadReplies& unread, const google::protobuf::Message& reply,
            Action action, Conclusion conclusion)
      : ApiCall(context, unread),
        reply_(reply),
        action_(std::move(action)),
        conclusion_(std::move(conclusion)) {}

 protected:
  void Step(Coordinator& coordinator, absl::Time now) override {
    if (ticket_ == nullptr) {
      const absl::StatusOr<Ticket> ticket = action_(coordinator, now);
      ticket_ = ticket.value_or(nullptr);
      if (ticket_ == nullptr) Reply(ticket.status());
    } else if (IsSettled(*ticket_, coordinator.registry())) {
      Reply(conclusion_(ViewWithReport(*ticket_, coordinator.fleet())));
    } else if (IsGone()) {
      coordinator.AbandonPlan(ticket_, now);
      End(Gone());
    }
  }

 private:
  void Reply(const absl::Status& status) {
    NoteUnread(reply_.ByteSizeLong());
    End(status);
  }

  const google::protobuf::Message& reply_;
  const Action action_;
  const Conclusion conclusion_;
  Ticket ticket_;
};

// A call whose reply is the first version to be ready after a given one.
class AwaitingCall final : public ApiCall<Unary> {
 public:
  AwaitingCall(Context& context, UnreadReplies& unread, const v1::ModelRequest& request,
               v1::Model& reply)
      : ApiCall(context, unread), request_(request), reply_(reply) {}

 protected:
  void Step(Coordinator& coordinator, absl::Time /*now*/) override {
    if (IsGone()) return End(Gone());
    for (const auto& entry : coordinator.registry().Named(request_.name())) {
      if (entry->load.phase() != Load::Phase::kResident ||
          entry->load.record().version() <= request_.version())
        continue;
      reply_ = ViewWithReport(*entry, coordinator.fleet());
      if (reply_.state() != v1::Model::READY) continue;
      NoteUnread(reply_.ByteSizeLong());
      return End(absl::OkStatus());
    }
  }

 private:
  const v1::ModelRequest& request_;
  v1::Model& reply_;
};

// The gRPC handlers of weightlift.v1.Coordinator.
class ApiService final : public v1::Coordinator::CallbackService {
 public:
  ApiService(CoordinatorRuntime& runtime, const ListeningPort& port)
      : runtime_(runtime), port_(port) {}

  Unary* Plan(Context* call, const v1::PlanRequest* request, v1::Report* report) override {
    return Answer(
        *call, *report, [=](Coordinator& c, absl::Time now) { return c.SubmitPlan(*request, now); },
        [=](v1::Model model) {
          *report = std::move(*model.mutable_report());
          return FromError(model.error());
        });
  }

  Events* Load(Context* call, const v1::LoadRequest* request) override {
    return Stream(*call, [=](Coordinator& c, absl::Time now) { return c.Submit(*request, now); });
  }

  Events* Watch(Context* call, const v1::ModelRequest* request) override {
    return Stream(*call, [=](Coordinator& c, absl::Time /*now*/) {
      return FindModel(c, *request, Prefer::kLatest);
    });
  }

  Unary* Get(Context* call, const v1::ModelRequest* request, v1::Model* model) override {
    return Answer(*call, *model, [=](Coordinator& c, absl::Time /*now*/) -> absl::StatusOr<Ticket> {
      const absl::StatusOr<Ticket> ticket = FindModel(c, *request, Prefer::kResident);
      if (!ticket.ok()) return ticket.status();
      *model = ViewWithReport(**ticket, c.fleet());
      return Ticket();
    });
  }

  Unary* Await(Context* call, const v1::ModelRequest* request, v1::Model* model) override {
    return AwaitingCall::Start<AwaitingCall>(runtime_, port_.Authenticate(*call), *call, unread_,
                                             *request, *model);
  }

  Unary* List(Context* call, const v1::ListRequest* /*request*/, v1::ListResponse* list) override {
    return Answer(*call, *list, [=](Coordinator& c, absl::Time /*now*/) {
      *list = ListAll(c);
      return Ticket();
    });
  }

  Unary* Cancel(Context* call, const v1::NameRequest* request, v1::Model* model) override {
    return AnswerWithModel(*call, *model, [=](Coordinator& c, absl::Time now) {
      return c.Cancel(request->name(), absl::CancelledError("the load was cancelled"), now);
    });
  }

  Unary* Unload(Context* call, const v1::NameRequest* request, v1::Model* model) override {
    return AnswerWithModel(*call, *model, [=](Coordinator& c, absl::Time now) {
      return c.Unload(request->name(), now);
    });
  }

 private:
  Events* Stream(Context& call, Action action) {
    return StreamingCall::Start<StreamingCall>(runtime_, port_.Authenticate(call), call, unread_,
                                               std::move(action));
  }

  Unary* Answer(Context& call, const google::protobuf::Message& reply, Action action,
                UnaryCall::Conclusion conclusion = nullptr) {
    return UnaryCall::Start<UnaryCall>(runtime_, port_.Authenticate(call), call, unread_, reply,
                                       std::move(action), std::move(conclusion));
  }

  Unary* AnswerWithModel(Context& call, v1::Model& model, Action action) {
    return Answer(call, model, std::move(action), [&model](v1::Model settled) {
      model = std::move(settled);
      return absl::OkStatus();
    });
  }

  CoordinatorRuntime& runtime_;
  const ListeningPort& port_;
  UnreadReplies unread_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewApiService(CoordinatorRuntime& runtime,
                                             const ListeningPort& port) {
  return std::make_unique<ApiService>(runtime, port);
}

}  // namespace weightlift
