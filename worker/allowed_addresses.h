// Which addresses lie under a worker's --allow prefixes. It goes by their text alone.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace weightlift {

// The prefix, as IsUnderAddress takes it.
absl::StatusOr<std::string> ParseAddressPrefix(std::string_view prefix);

// By whole components, at any revision. Never if a server might resolve it to somewhere else.
bool IsUnderAddress(std::string_view address, std::string_view prefix);

}  // namespace weightlift
