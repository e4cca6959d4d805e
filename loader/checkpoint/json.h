// The JSON documents of a checkpoint, as plain structs. The only user of simdjson.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/dims.h"
#include "loader/checkpoint/dtype.h"

namespace weightlift {

// Spare capacity that saves the functions below a copy of their text.
inline constexpr size_t kJsonPadding = 64;

// A tensor as a header declares it.
struct Entry {
  std::string name;
  DType dtype = DType::kU8;
  Dims shape;
  // From the start of the data.
  uint64_t begin = 0;
  uint64_t end = 0;
  // Where it lies in a larger tensor, if torch's sharded writer recorded that.
  std::optional<Dims> origin;
};

// These check syntax, types and limits, and keep the text's order and any repeated keys. Errors are
// INVALID_ARGUMENT and give only the cause.

absl::StatusOr<std::vector<Entry>> ParseHeaderJson(std::string text);

struct IndexJson {
  // Tensor and file. Unset if the document has no weight_map.
  std::optional<std::vector<std::pair<std::string, std::string>>> weight_map;
  std::optional<uint64_t> total_size;
};

absl::StatusOr<IndexJson> ParseIndexJson(std::string text);

inline constexpr std::string_view kWeightsKey = "transformers_weights";

// The value of that key in a model's config, unless it is absent or null.
absl::StatusOr<std::optional<std::string>> ParseConfigJson(std::string text);

}  // namespace weightlift
