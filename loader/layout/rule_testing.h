// Applies rules that are given as JSON.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/testing.h"
#include "loader/layout/apply.h"
#include "loader/layout/rules.h"
#include "loader/layout/testing.h"

namespace weightlift {

inline auto Refused(const char* text) { return IsError(absl::StatusCode::kInvalidArgument, text); }

inline absl::StatusOr<Sharding> Apply(const std::vector<TensorSpec>& tensors,
                                      std::string_view rules, std::string_view mesh,
                                      uint32_t devices) {
  WL_ASSIGN_OR_RETURN(const v1::Layout layout,
                      ParseLayout(absl::StrCat(R"({"rules": [)", rules, "]}")));
  return ApplyLayout(ManifestOf(tensors), layout, mesh, devices);
}

inline absl::StatusOr<Sharding> Split(const Dims& shape, std::string_view splits,
                                      std::string_view mesh, uint32_t devices) {
  return Apply({{"w", shape}}, absl::StrCat(R"({"match": "w", "split": [)", splits, "]}"), mesh,
               devices);
}

// Each device's boxes of the first tensor, as "origin+extent".
inline std::vector<std::string> Boxes(const absl::StatusOr<Sharding>& sharding, uint32_t devices) {
  std::vector<std::string> all(devices);
  for (uint32_t device = 0; device < devices; ++device) {
    for (const Fill& fill : sharding.value().shard_specs[0].ShardOn(device).fills) {
      absl::StrAppend(&all[device], FormatDims(fill.from), "+", FormatDims(fill.extent));
    }
  }
  return all;
}

}  // namespace weightlift
