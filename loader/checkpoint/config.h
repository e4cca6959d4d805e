// What a model's config.json says about its files.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "loader/storage/storage.h"

namespace weightlift {

// The file or index that `transformers_weights` names, relative to `folder`. Unset if the config is
// absent, may not be read or names none.
absl::StatusOr<std::optional<std::string>> ConfiguredWeights(Storage& storage,
                                                             const std::string& folder);

}  // namespace weightlift
