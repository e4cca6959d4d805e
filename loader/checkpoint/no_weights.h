// Explains a folder that has no safetensors weights of its own.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "loader/checkpoint/place.h"
#include "loader/storage/storage.h"

namespace weightlift {

// The folders directly within `place` that hold safetensors weights, among its first few hundred
// entries.
std::vector<std::string> SubfoldersWithWeights(Storage& storage, const Place& place);

// The refusal of `place`, which says what is there instead.
absl::Status RefuseFolderWithoutWeights(Storage& storage, const Place& place);

}  // namespace weightlift
