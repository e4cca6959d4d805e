#include "job/grpc/heartbeat_rpc.h"

#include <chrono>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "transport/grpc/connection.h"
#include "weightlift/internal/one_shot.grpc.pb.h"

namespace weightlift {

absl::StatusOr<internal::HeartbeatResponse> OneShotClient::Heartbeat(
    const internal::HeartbeatRequest& heartbeat, const std::stop_token& stop) {
  // The address of a pod that is gone answers nothing, and gRPC would wait for 20 s.
  constexpr std::chrono::seconds kDeadline(6);
  // A channel that has failed keeps its addresses for 30 s, and backs off for up to 2 minutes.
  if (channel_ == nullptr) {
    absl::StatusOr<std::shared_ptr<grpc::Channel>> dialed =
        Dial(endpoint_, stop, absl::FromChrono(kDeadline));
    if (absl::IsCancelled(dialed.status())) return absl::UnavailableError("interrupted");
    WL_ASSIGN_OR_RETURN(channel_, std::move(dialed));
  }
  const std::unique_ptr<grpc::ClientContext> call = NewCall(endpoint_);
  call->set_deadline(std::chrono::system_clock::now() + kDeadline);
  const std::stop_callback cancel(stop, [&] { call->TryCancel(); });
  internal::HeartbeatResponse response;
  absl::Status status =
      FromGrpc(internal::OneShot::Stub(channel_).Heartbeat(call.get(), heartbeat, &response));
  if (status.ok()) return response;
  channel_.reset();
  if (absl::IsUnimplemented(status)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "what listens at ", endpoint_.address.ToString(),
        " is not host 0 of a job; a load through `weightlift coordinator` takes no --devices, "
        "--host-index or command"));
  }
  if (IsRefusal(status) && !absl::IsResourceExhausted(status)) return status;
  return absl::UnavailableError(absl::IsDeadlineExceeded(status) ? "no answer" : status.message());
}

}  // namespace weightlift
