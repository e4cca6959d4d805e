#include "loader/storage/http/redirect_policy.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/storage/http/url.h"

namespace weightlift {
namespace {

std::atomic<const AddressFilter*> confinement = nullptr;

absl::Status CheckZone(const std::string& origin, Zone zone, Zone innermost) {
  if (zone <= innermost) return absl::OkStatus();
  if (zone == Zone::kLinkLocal) {
    return absl::FailedPreconditionError(
        "the request leads to a link-local or metadata address, which is not followed");
  }
  if (confinement == nullptr) {
    return absl::FailedPreconditionError(
        "the server redirects to a loopback address, which is not followed");
  }
  return absl::PermissionDeniedError(
      absl::StrCat("the server redirects to an address at ", Printable(origin),
                   " that is neither public nor among what this worker may read; if that is meant, "
                   "add it to the worker's --allow"));
}

}  // namespace

void ConfineRedirects(const AddressFilter* is_allowed) { confinement = is_allowed; }

ConnectLimit LimitOf(const HttpRequest& request) {
  // Requests for credentials follow no redirect, and are the ones that go to link-local addresses.
  if (confinement == nullptr || request.to_store || !request.follow_redirects) return {};
  return {.innermost = std::max(Zone::kLoopback, ZoneOfHost(UrlHost(request.url)))};
}

absl::StatusOr<Redirect> AdmitRedirect(const HttpTry& from, std::string url) {
  WL_ASSIGN_OR_RETURN(const std::string origin, UrlOrigin(url));
  const std::string host = UrlHost(url);
  const Zone source =
      std::min(Zone::kLoopback, from.zone.value_or(ZoneOfHost(UrlHost(from.request.url))));
  const AddressFilter* is_allowed = confinement;
  ConnectLimit limit{.innermost = Zone::kPublic};
  bool must_be_public = false;
  if (is_allowed == nullptr) {
    limit.innermost = std::max(source, Zone::kPrivate);
  } else if ((*is_allowed)(url)) {
    limit.innermost = Zone::kLoopback;
  } else if (from.request.to_store) {
    limit.innermost = source;
  } else {
    must_be_public = true;
  }
  WL_RETURN_IF_ERROR(CheckZone(origin, ZoneOfHost(host), limit.innermost));
  if (must_be_public) {
    // A proxy resolves the name again, so only a certificate ties it to what it means here.
    limit.through_proxy = origin.starts_with("https:") && !from.settings->https_proxy.empty() &&
                          ResolvesToPublic(host);
  }
  return Redirect{.url = std::move(url), .limit = limit};
}

absl::Status CheckConnection(const HttpTry& attempt, Zone zone) {
  return CheckZone(attempt.origin, zone, attempt.limit.innermost);
}

absl::Status CheckProxyUse(const HttpTry& attempt) {
  if (attempt.limit.through_proxy) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("the server redirects to an address at ", Printable(attempt.origin),
                   ", and the proxy hides whether that is public; if it is meant, add it to the "
                   "worker's --allow"));
}

}  // namespace weightlift
