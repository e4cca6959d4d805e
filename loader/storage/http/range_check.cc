#include "loader/storage/http/range_check.h"

#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"

namespace weightlift {
namespace {

// Listings, headers and caches differ in how they wrap one and the same tag.
std::string_view BareTag(std::string_view etag) {
  return absl::StripSuffix(absl::StripPrefix(absl::StripPrefix(etag, "W/"), "\""), "\"");
}

absl::Status CheckVersion(const HttpResponse& head, const RemoteObject::Facts& facts) {
  if (!facts.etag.empty() && BareTag(head.Header("etag")) != BareTag(facts.etag)) {
    return ObjectChangedError("replaced", "it has another ETag");
  }
  if (!facts.last_modified.empty() && head.Header("last-modified") != facts.last_modified) {
    return ObjectChangedError("replaced", "it has another time of modification");
  }
  return absl::OkStatus();
}

}  // namespace

std::optional<ContentRange> ParseContentRange(std::string_view header) {
  if (!absl::StartsWithIgnoreCase(header, "bytes ")) return std::nullopt;
  const std::vector<std::string_view> parts =
      absl::StrSplit(header.substr(6), absl::ByAnyChar("-/"));
  ContentRange range;
  uint64_t last = 0;
  if (parts.size() != 3 || !absl::SimpleAtoi(parts[0], &range.begin) ||
      !absl::SimpleAtoi(parts[1], &last) || !absl::SimpleAtoi(parts[2], &range.total) ||
      range.begin > last || last >= range.total) {
    return std::nullopt;
  }
  range.end = last + 1;
  return range;
}

absl::StatusOr<uint64_t> CheckRangeResponse(const HttpResponse& head,
                                            const RemoteObject::Facts& facts, uint64_t begin,
                                            uint64_t end) {
  WL_RETURN_IF_ERROR(CheckNotEncoded(head));
  WL_RETURN_IF_ERROR(CheckVersion(head, facts));
  uint64_t length = 0;
  const bool has_length = absl::SimpleAtoi(head.Header("content-length"), &length);
  std::optional<ContentRange> range = ParseContentRange(head.Header("content-range"));
  if (head.status == 200 && !range.has_value()) {
    if (begin != 0 || end != facts.size) return RangeIgnoredError();
    range = {.begin = 0, .end = end, .total = has_length ? length : end};
  }
  if (range.has_value() && range->total != facts.size) {
    return ObjectChangedError("replaced",
                              absl::StrCat("it has ", range->total, " bytes, not ", facts.size));
  }
  if ((head.status != 200 && head.status != 206) || !range.has_value() || range->begin != begin ||
      range->end > end || (has_length && length != range->end - begin)) {
    return absl::DataLossError(
        absl::StrCat("the server sent other bytes than those asked for: HTTP ", head.status,
                     " with the Content-Range ", Quote(head.Header("content-range")),
                     has_length ? absl::StrCat(" and ", Count(length, "byte")) : "", ", for bytes ",
                     begin, "-", end - 1));
  }
  return range->end;
}

absl::Status CheckNotEncoded(const HttpResponse& head) {
  const std::string encoding = head.Header("content-encoding");
  // Some uploads to S3 leave "aws-chunked" on an object whose bytes are plain.
  if (encoding.empty() || absl::EqualsIgnoreCase(encoding, "identity") ||
      encoding == "aws-chunked") {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat("it is served with the Content-Encoding ", Quote(encoding),
                   ", so it cannot be read in parts; store and serve it uncompressed"));
}

absl::Status RangeIgnoredError() {
  return absl::FailedPreconditionError(
      "the server ignores Range requests and sends the whole file; use one that supports them, or "
      "download the checkpoint first");
}

absl::Status ObjectChangedError(std::string_view how, std::string_view evidence) {
  return absl::DataLossError(absl::StrCat("it was ", how, " during the load (", evidence,
                                          "); load it when nothing is writing to it"));
}

}  // namespace weightlift
