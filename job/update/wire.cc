#include "job/update/wire.h"

#include <string>

#include "base/status.h"
#include "loader/plan/spec.h"
#include "worker/exchange/checksum.h"

namespace weightlift {

uint64_t HashOfChunk(std::span<const std::byte> bytes) { return ChecksumOf({&bytes, 1}); }

void AnswerRequests(MessageStream& stream,
                    absl::FunctionRef<absl::Status(const internal::UpdateRequest&)> answer) {
  internal::UpdateRequest request;
  absl::Status status;
  while (status.ok()) {
    const absl::StatusOr<std::string> message = stream.Receive();
    if (!message.ok()) return;
    status = request.ParseFromString(*message) ? answer(request)
                                               : absl::DataLossError("a request is garbled");
  }
  if (absl::IsUnavailable(status) || stream.stop().stop_requested()) return;
  internal::UpdateReply reply;
  *reply.mutable_error() = ToError(status);
  stream.Send(reply.SerializeAsString()).IgnoreError();
}

absl::Status SendChunk(MessageStream& stream, uint32_t index, uint64_t hash, bool is_delta,
                       std::span<const std::byte> payload) {
  using Sent = internal::UpdateReply::Chunk;
  internal::UpdateReply reply;
  Sent& chunk = *reply.mutable_chunk();
  chunk.set_index(index);
  chunk.set_hash(hash);
  chunk.set_encoding(is_delta ? Sent::DELTA : Sent::WHOLE);
  chunk.set_bytes(payload.size());
  return stream.Send(reply.SerializeAsString(), payload);
}

absl::StatusOr<internal::UpdateReply> NextReply(MessageStream& stream) {
  internal::UpdateReply reply;
  while (reply.body_case() == internal::UpdateReply::BODY_NOT_SET) {
    WL_ASSIGN_OR_RETURN(const std::string message, stream.Receive());
    if (!reply.ParseFromString(message) || reply.chunk().bytes() > kUpdateChunkBytes)
      return absl::DataLossError("a reply is garbled");
  }
  WL_RETURN_IF_ERROR(FromError(reply.error()));
  return reply;
}

absl::StatusOr<internal::UpdateReply> Ask(MessageStream& stream,
                                          const internal::UpdateRequest& request) {
  WL_RETURN_IF_ERROR(stream.Send(request.SerializeAsString()));
  return NextReply(stream);
}

absl::Status OfPublisher(const absl::Status& status, std::string_view address) {
  if (!absl::IsUnavailable(status) && !absl::IsPermissionDenied(status)) return status;
  return Annotate(status, "cannot reach the publisher at " +
                              PeerAddress::Parse(address).value_or(PeerAddress()).network);
}

}  // namespace weightlift
