// Where a redirect may lead. The limit is set when a server redirects, and is checked against each
// address that is then connected to.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "loader/storage/http/http_try.h"

namespace weightlift {

using AddressFilter = std::function<bool(const std::string& url)>;

// For a process that reads what others ask for. From now on a redirect is followed only to an
// address that `is_allowed` accepts, to a public one, or from a store's endpoint to that endpoint's
// own zone. `is_allowed` is called from any thread, and outlives all requests. Null lifts the rule.
void ConfineRedirects(const AddressFilter* is_allowed);

// The limit for the request's own address, before any redirect.
ConnectLimit LimitOf(const HttpRequest& request);

// Sets the limit for a redirect of `from` to `url`. Refuses one whose spelling alone is beyond the
// limit. It waits for DNS only in a confined process, and only where a proxy would hide the
// address.
absl::StatusOr<Redirect> AdmitRedirect(const HttpTry& from, std::string url);

// Whether `attempt` may connect to an address in this zone, or to a proxy. The error is the same
// whatever listens there.
absl::Status CheckConnection(const HttpTry& attempt, Zone zone);
absl::Status CheckProxyUse(const HttpTry& attempt);

}  // namespace weightlift
