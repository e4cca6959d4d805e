#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/storage/storage.h"

namespace weightlift {

// Confines `inner` to what lies under one of `prefixes`, by
// whole components and after resolving links in both. Any other path is PERMISSION_DENIED, whether
// or not it exists, and a relative one is INVALID_ARGUMENT. There must be a prefix, and each that
// is not an address must exist; they are resolved once, now.
absl::StatusOr<std::unique_ptr<Storage>> NewAllowedStorage(
    std::unique_ptr<Storage> inner, const std::vector<std::string>& prefixes);

}  // namespace weightlift
