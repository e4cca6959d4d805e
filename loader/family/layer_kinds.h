// The layers of a model that have other sizes or fewer modules than its config gives the rest.
#pragma once

#include <cstdint>
#include <set>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json_tree.h"
#include "loader/family/config_reader.h"

namespace weightlift {

// Layers that all differ from the ordinary ones in the same way.
struct LayerKind {
  std::vector<uint64_t> numbers;
  // Sizes that replace the config's.
  ConfigReader::Sizes sizes;
  // Modules that these layers need not store, by the last part of their names.
  std::set<std::string_view> lacks;
};

// Applies the "exceptions" and "per_layer" of `family`, which outlives the result. Ordinary layers
// are of no kind. Errors are those of ConfigReader.
absl::StatusOr<std::vector<LayerKind>> FindLayerKinds(const JsonTree& family,
                                                      const ConfigReader& model);

}  // namespace weightlift
