#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "base/units.h"

namespace weightlift {

// The contents of a settings file or a pipe. An error gives just the reason.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path, uint64_t max_bytes = 16 * kMiB);

}  // namespace weightlift
