// Parses headers and indexes, which may be too large for a JsonTree, into plain structs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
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
  // The tensor's bytes, counted from the end of the header.
  uint64_t begin = 0;
  uint64_t end = 0;
  // Where the tensor lies in a larger tensor, if torch's sharded writer recorded that.
  std::optional<Dims> origin;
};

// Both parsers take UTF-8, check syntax, types and limits, and keep the text's order and any
// repeated keys. Errors are INVALID_ARGUMENT and give only the cause.

// Adds the header's __metadata__ to `metadata`, unless that is null, and likewise sets `save_id`.
absl::StatusOr<std::vector<Entry>> ParseHeaderJson(std::string text,
                                                   std::map<std::string, std::string>* metadata,
                                                   std::string* save_id = nullptr);

// The fields of an index that a scan uses.
struct IndexJson {
  // Each tensor's name and its file. Unset if the document has no weight_map.
  std::optional<std::vector<std::pair<std::string, std::string>>> weight_map;
  std::optional<uint64_t> total_size;
  // The object under kRecordKey, as JSON, or empty.
  std::string record;
};

absl::StatusOr<IndexJson> ParseIndexJson(std::string text);

}  // namespace weightlift
