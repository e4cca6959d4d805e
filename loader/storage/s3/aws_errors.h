#pragma once

#include <string>

#include "loader/storage/http/http.h"

namespace weightlift {

// The code of an error from S3, STS or a container endpoint, if it is one that AWS's own clients
// retry whatever its status. Otherwise empty. For HttpRequest::transient_code.
std::string TransientAwsCode(const HttpResponse& response);

}  // namespace weightlift
