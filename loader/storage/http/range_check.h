// Whether a response holds the bytes that were asked for. Errors do not name the object.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "loader/storage/http/object_store.h"

namespace weightlift {

// A parsed Content-Range header: bytes [begin, end) of `total`.
struct ContentRange {
  uint64_t begin = 0;
  uint64_t end = 0;
  uint64_t total = 0;
};

// Parses "bytes 0-9/100".
std::optional<ContentRange> ParseContentRange(std::string_view header);

// Checks the head of a 2xx response to a request for [begin, end). Returns where its body ends,
// which may be before `end`. DATA_LOSS for another version or other bytes; FAILED_PRECONDITION for
// a server that ignores Range or encodes the body.
absl::StatusOr<uint64_t> CheckRangeResponse(const HttpResponse& head,
                                            const RemoteObject::Facts& facts, uint64_t begin,
                                            uint64_t end);

// FAILED_PRECONDITION if the body is compressed.
absl::Status CheckNotEncoded(const HttpResponse& head);

absl::Status RangeIgnoredError();

// `how` is "replaced" or "removed".
absl::Status ObjectChangedError(std::string_view how, std::string_view evidence);

}  // namespace weightlift
