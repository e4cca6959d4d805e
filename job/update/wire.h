// Both ends of the requests of update.proto.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/units.h"
#include "transport/tcp/message_stream.h"
#include "weightlift/internal/update.pb.h"

namespace weightlift {

// Small, since a chain of relays is late by one chunk for each of them.
inline constexpr uint64_t kUpdateChunkBytes = 512 * kKiB;
// How often a server that has nothing to send yet says so.
inline constexpr absl::Duration kSignOfLife = absl::Milliseconds(250);

uint64_t HashOfChunk(std::span<const std::byte> bytes);

// Answers requests until the connection ends. An error of `answer` is its last reply.
void AnswerRequests(MessageStream& stream,
                    absl::FunctionRef<absl::Status(const internal::UpdateRequest&)> answer);
absl::Status SendChunk(MessageStream& stream, uint32_t index, uint64_t hash, bool is_delta,
                       std::span<const std::byte> payload);

// The next one that has a body, or the error that it has.
absl::StatusOr<internal::UpdateReply> NextReply(MessageStream& stream);
absl::StatusOr<internal::UpdateReply> Ask(MessageStream& stream,
                                          const internal::UpdateRequest& request);

// Names the publisher, or one of its ranks, in an error of the connection to that address.
absl::Status OfPublisher(const absl::Status& status, std::string_view address);

}  // namespace weightlift
