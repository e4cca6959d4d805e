// A file on a web server.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "loader/storage/http/object_store.h"

namespace weightlift {

// Makes the object from the response to a GET of its first byte, which is a success or a 416. `get`
// has no range.
absl::StatusOr<std::shared_ptr<const RemoteObject>> NewWebObject(const std::string& address,
                                                                 HttpRequest get,
                                                                 const HttpResponse& response);

// Whether the only sign of the file's version is a time so recent that the file could change again
// and keep it, since times count in seconds.
bool IsTooNewToVersion(const HttpResponse& response);

// The error for a response that is no success.
absl::Status ExplainWebResponse(const std::string& address, const HttpResponse& response);

bool IsWebPage(const HttpResponse& response);

}  // namespace weightlift
