#include "loader/storage/http/web_object.h"

#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/storage/http/range_check.h"

namespace weightlift {
namespace {

// One version of a file on a web server.
class WebObject final : public RemoteObject {
 public:
  WebObject(Facts facts, std::string address, HttpRequest get)
      : RemoteObject(std::move(facts)), address_(std::move(address)), get_(std::move(get)) {}

  absl::StatusOr<HttpRequest> NewGet(bool) const override { return get_; }

  absl::Status Explain(const HttpResponse& response) const override {
    return ExplainWebResponse(address_, response);
  }

 private:
  const std::string address_;
  const HttpRequest get_;
};

absl::StatusOr<uint64_t> SizeOf(const HttpResponse& response) {
  if (response.status == 416) return 0;  // It has no first byte.
  WL_RETURN_IF_ERROR(CheckNotEncoded(response));
  if (const auto range = ParseContentRange(response.Header("content-range"))) return range->total;
  if (response.status != 200) {
    return absl::FailedPreconditionError(
        absl::StrCat("the server does not tell its size (HTTP ", response.status, ")"));
  }
  if (IsWebPage(response)) {
    return absl::InvalidArgumentError(
        "it is a web page; give the address that downloads the file itself");
  }
  // The file can still be read whole, which will do for a small one.
  if (uint64_t size = 0; absl::SimpleAtoi(response.Header("content-length"), &size)) return size;
  return RangeIgnoredError();
}

// A weak tag may outlast a change of the bytes.
bool HasStrongTag(const HttpResponse& response) {
  const std::string etag = response.Header("etag");
  return !etag.empty() && etag != R"("")" && !etag.starts_with("W/");
}

std::optional<absl::Time> TimeIn(const HttpResponse& response, const char* header) {
  absl::Time time;
  if (!absl::ParseTime("%a, %d %b %Y %H:%M:%S GMT", response.Header(header), &time, nullptr)) {
    return std::nullopt;
  }
  return time;
}

// Some servers give every file the epoch, and others the time of the request.
bool HasTrueTime(const HttpResponse& response) {
  if (response.Header("last-modified").empty() || IsTooNewToVersion(response)) return false;
  const std::optional<absl::Time> time = TimeIn(response, "last-modified");
  return !time || *time > absl::UnixEpoch() + absl::Seconds(1);
}

}  // namespace

bool IsTooNewToVersion(const HttpResponse& response) {
  const std::optional<absl::Time> time = TimeIn(response, "last-modified");
  if (HasStrongTag(response) || !time) return false;
  return absl::AbsDuration(TimeIn(response, "date").value_or(absl::Now()) - *time) <
         absl::Seconds(1);
}

absl::StatusOr<std::shared_ptr<const RemoteObject>> NewWebObject(const std::string& address,
                                                                 HttpRequest get,
                                                                 const HttpResponse& response) {
  const absl::StatusOr<uint64_t> size = SizeOf(response);
  if (!size.ok()) return Annotate(size.status(), absl::StrCat("cannot read ", Printable(address)));
  const std::string etag = response.Header("etag");
  RemoteObject::Facts facts = {.size = *size, .etag = etag, .redirects = response.url != get.url};
  if (HasStrongTag(response)) {
    facts.version = etag;
    // A server that redirects does not know the tag. Responses are checked in any case.
    if (!facts.redirects && etag.starts_with('"')) get.headers.emplace_back("If-Match", etag);
  } else if (HasTrueTime(response)) {
    facts.last_modified = response.Header("last-modified");
    facts.version = absl::StrCat(etag, etag.empty() ? "" : " ", facts.last_modified, " ", *size);
  }
  return std::make_shared<const WebObject>(std::move(facts), address, std::move(get));
}

absl::Status ExplainWebResponse(const std::string& address, const HttpResponse& response) {
  const std::string name = Printable(address);
  const std::string code = absl::StrCat(" (HTTP ", response.status, ")");
  switch (response.status) {
    case 404:
    case 410:
      return absl::NotFoundError(absl::StrCat(name, " was not found", code));
    case 401:
    case 403:
      return absl::PermissionDeniedError(absl::StrCat(
          "no permission to read ", name, code,
          "; its address may need a user and password or a signature, or have one that expired"));
    case 407:
      return absl::PermissionDeniedError(absl::StrCat("the proxy refuses to fetch ", name, code,
                                                      "; check http_proxy and its password"));
    default:
      return absl::FailedPreconditionError(
          absl::StrCat("the server refuses the request for ", name, code));
  }
}

bool IsWebPage(const HttpResponse& response) {
  return absl::StartsWithIgnoreCase(response.Header("content-type"), "text/html");
}

}  // namespace weightlift
