#include "transport/grpc/client.h"

#include <algorithm>
#include <chrono>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "transport/grpc/connection.h"
#include "weightlift/v1/coordinator.grpc.pb.h"

namespace weightlift {
namespace {

using Stub = v1::Coordinator::Stub;

constexpr absl::Duration kFirstContact = absl::Seconds(3);
constexpr absl::Duration kRestart = absl::Minutes(2);
constexpr absl::Duration kPause = absl::Milliseconds(200);

absl::Status Unreachable(const Endpoint& endpoint, const absl::Status& status) {
  return Annotate(status, absl::StrCat("the coordinator at ", endpoint.address.ToString(),
                                       " is not running, or its TLS settings differ"));
}

// gRPC gives no message for a service that the server lacks.
absl::Status Explained(const Endpoint& endpoint, const absl::Status& status) {
  if (!absl::IsUnimplemented(status) || !status.message().empty()) return status;
  return absl::UnimplementedError(
      absl::StrCat("what listens at ", endpoint.address.ToString(),
                   " takes no requests; if it is host 0 of a job, the other hosts need --devices, "
                   "--host-index or a command"));
}

template <typename Request, typename Response>
absl::StatusOr<Response> Call(const Endpoint& endpoint,
                              grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                           Response*),
                              const Request& request) {
  for (const absl::Time deadline = SteadyNow() + kFirstContact;; absl::SleepFor(kPause)) {
    Response response;
    const std::unique_ptr<grpc::ClientContext> call = NewCall(endpoint);
    const absl::StatusOr<std::shared_ptr<grpc::Channel>> channel = Dial(endpoint);
    const absl::Status status =
        channel.ok() ? FromGrpc((Stub(*channel).*method)(call.get(), request, &response))
                     : channel.status();
    if (status.ok()) return response;
    if (!absl::IsUnavailable(status) || WasAnswered(*call)) {
      return Explained(endpoint, status);
    }
    if (SteadyNow() > deadline) return Unreachable(endpoint, status);
  }
}

v1::NameRequest Named(const std::string& name) {
  v1::NameRequest request;
  request.set_name(name);
  return request;
}

}  // namespace

absl::StatusOr<v1::Report> CoordinatorClient::Plan(const v1::PlanRequest& request) const {
  return Call(endpoint_, &Stub::Plan, request);
}

absl::StatusOr<v1::ListResponse> CoordinatorClient::List() const {
  return Call(endpoint_, &Stub::List, v1::ListRequest());
}

absl::StatusOr<v1::Model> CoordinatorClient::Cancel(const std::string& name) const {
  return Call(endpoint_, &Stub::Cancel, Named(name));
}

absl::StatusOr<v1::Model> CoordinatorClient::Unload(const std::string& name) const {
  return Call(endpoint_, &Stub::Unload, Named(name));
}

absl::StatusOr<v1::Model> CoordinatorClient::Await(const v1::ModelRequest& after,
                                                   absl::Duration timeout,
                                                   const std::stop_token& stop) const {
  const absl::Time end = absl::Now() + timeout;
  WL_RETURN_IF_ERROR(List().status());
  for (absl::Time deadline = SteadyNow() + kRestart;; absl::SleepFor(kPause)) {
    v1::Model model;
    const std::unique_ptr<grpc::ClientContext> call = NewCall(endpoint_);
    if (end != absl::InfiniteFuture())
      call->set_deadline(absl::ToChronoTime(std::max(end, absl::Now() + kPause)));
    const std::stop_callback cancel(stop, [&] { call->TryCancel(); });
    const absl::Time began = SteadyNow();
    const absl::StatusOr<std::shared_ptr<grpc::Channel>> channel = Dial(endpoint_, stop);
    absl::Status status =
        channel.ok() ? FromGrpc(Stub(*channel).Await(call.get(), after, &model)) : channel.status();
    if (status.ok()) return model;
    if (absl::IsDeadlineExceeded(status) || absl::Now() > end) {
      return absl::DeadlineExceededError(absl::StrCat(
          "no version after ", after.version(), " is ready after ", absl::FormatDuration(timeout)));
    }
    if (stop.stop_requested() || !(absl::IsUnavailable(status) || absl::IsCancelled(status)))
      return status;
    if (SteadyNow() - began > kRestart / 2) deadline = SteadyNow() + kRestart;  // It was there.
    if (SteadyNow() > deadline) return Unreachable(endpoint_, status);
  }
}

absl::Status CoordinatorClient::Load(const v1::LoadRequest& request, const Observer& observer,
                                     const std::stop_token& stop) const {
  for (absl::Time deadline = SteadyNow() + kFirstContact;; absl::SleepFor(kPause)) {
    const std::unique_ptr<grpc::ClientContext> call = NewCall(endpoint_);
    const std::stop_callback cancel(stop, [&] { call->TryCancel(); });
    const absl::StatusOr<std::shared_ptr<grpc::Channel>> channel = Dial(endpoint_, stop);
    absl::Status status = channel.status();
    bool heard = false;
    bool failed = false;
    if (channel.ok()) {
      Stub stub(*channel);
      const auto events = stub.Load(call.get(), request);
      for (v1::LoadEvent event; events->Read(&event); heard = true) {
        failed = event.model().has_error();
        observer.on_event(event);
      }
      status = FromGrpc(events->Finish());
    }
    if (!absl::IsUnavailable(status) || failed) return Explained(endpoint_, status);
    if (heard) {
      observer.on_lost();
      deadline = SteadyNow() + kRestart;
    }
    if (SteadyNow() < deadline) continue;
    return WasAnswered(*call) ? status : Unreachable(endpoint_, status);
  }
}

}  // namespace weightlift
