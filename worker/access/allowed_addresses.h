// Which addresses lie under a worker's --allow prefixes. It goes by their text alone.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace weightlift {

// Validates a prefix, and returns it in the form that IsUnderAddress takes.
absl::StatusOr<std::string> ParseAddressPrefix(std::string_view prefix);

// Compares by whole components, at any revision. False if a server might resolve the address to
// somewhere else.
bool IsUnderAddress(std::string_view address, std::string_view prefix);

// Whether `url`, where a server has redirected, lies under one of the web addresses among
// `prefixes`. Its query and the spelling of its host and port make no difference.
bool IsRedirectUnder(const std::string& url, const std::vector<std::string>& prefixes);

}  // namespace weightlift
