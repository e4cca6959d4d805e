// Web addresses. Those that these functions take may hold secrets; their errors do not.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace weightlift {

// The origin, as in "https://host:443", in lower case. INVALID_ARGUMENT for anything but a valid
// http(s) address.
absl::StatusOr<std::string> UrlOrigin(const std::string& url);

// The host, without the brackets of an IPv6 address. Empty if `url` is not valid.
std::string UrlHost(const std::string& url);

// Where a Location header leads. Refuses other schemes, and a step from https down to http.
absl::StatusOr<std::string> RedirectTarget(const std::string& from, const std::string& location);

// Escapes what a path cannot hold, '?' and '#' too. Valid escapes stay as they are.
std::string EscapeUrlPath(std::string_view path);

// Undoes valid escapes, and leaves any other '%'.
std::string UnescapeUrl(std::string_view text);

}  // namespace weightlift
