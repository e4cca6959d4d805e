#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace weightlift {

// The contents of a settings file or a pipe, of up to 16 MiB. An error gives just the reason.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path);

}  // namespace weightlift
