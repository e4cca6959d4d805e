// Narrows a sharding to some of its tensors.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "loader/layout/sharding.h"

namespace weightlift {

// INVALID_ARGUMENT unless `pattern` is in RE2's syntax.
absl::Status CheckSelectPattern(const std::string& pattern);

// Keeps the targets whose whole name matches. INVALID_ARGUMENT if none does.
absl::Status SelectByPattern(const Manifest& manifest, const std::string& pattern,
                             Sharding& sharding);

// Keeps the targets of these tensors, which are indexes into the manifest in rising order.
void SelectByIndex(std::span<const uint32_t> tensors, Sharding& sharding);

}  // namespace weightlift
