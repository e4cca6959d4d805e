#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace weightlift {

// The contents of a text file as UTF-8 with no byte order mark. The mark tells UTF-16 and UTF-32,
// which are INVALID_ARGUMENT if malformed. All else counts as UTF-8, which its parser must check.
absl::StatusOr<std::string> DecodeText(std::string bytes);

}  // namespace weightlift
