// A file on a web server.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "loader/remote/object_store.h"

namespace weightlift {

// From the response to a GET of its first byte, which is a success or a 416. `get` has no range.
absl::StatusOr<std::shared_ptr<const RemoteObject>> NewWebObject(const std::string& address,
                                                                 HttpRequest get,
                                                                 const HttpResponse& response);

// The error for a response that is no success.
absl::Status ExplainWebResponse(const std::string& address, const HttpResponse& response);

bool IsWebPage(const HttpResponse& response);

}  // namespace weightlift
