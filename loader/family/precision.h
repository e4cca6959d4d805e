// The tensors that transformers keeps in F32 when it loads a model in a narrower type.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json_tree.h"
#include "loader/checkpoint/manifest.h"
#include "loader/storage/storage.h"

namespace weightlift {

// CastOptions::keep_f32, by the model types in the config.json beside the checkpoint. `dtype` is as
// in v1::LoadSpec. The config is read only if the answer could matter. One that is absent names
// no type, and one that cannot be read is an error.
absl::StatusOr<std::vector<std::string>> NamesKeptInF32(Storage& storage,
                                                        const std::string& checkpoint,
                                                        const Manifest& manifest,
                                                        std::string_view dtype);

// The same by a config that is at hand, for a cast to a type narrower than F32.
std::vector<std::string> NamesKeptInF32(const JsonTree& config, DType target);

}  // namespace weightlift
