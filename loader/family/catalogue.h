// The data files in this folder, built into the program. docs/families.md gives their fields.
#pragma once

#include "absl/status/statusor.h"
#include "base/json_tree.h"

namespace weightlift {

// Each returns a file merged over its bases, or INVALID_ARGUMENT with what is known.

// The file in families/ that is named after the model_type of `config`, if it takes the other
// settings there.
absl::StatusOr<JsonTree> FindFamily(const JsonTree& config);

// The file in formats/ that is named after the quant_method of `quantization`, if it takes the
// other settings there. For null, the format of a model that is not quantised.
absl::StatusOr<JsonTree> FindWeightFormat(const JsonTree& quantization);

// The object in `quantization` that describes the weights, with its path as its key. Null if there
// is none. Where `format` has one for each group of modules, they must agree.
absl::StatusOr<JsonTree> FindWeightSettings(const JsonTree& quantization, const JsonTree& format);

// By model_type, the parts of names that stay F32: "always", and under a cast to "f16".
JsonTree KeepF32Table();

}  // namespace weightlift
