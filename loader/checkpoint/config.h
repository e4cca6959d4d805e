// Reads a model's config.json.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "loader/storage/storage.h"

namespace weightlift {

// The config.json beside a checkpoint.
struct ConfigFile {
  std::string path;
  // The contents, for ParseJsonTree. Unset if there is no such file.
  std::optional<std::string> bytes;
};

// `checkpoint` is as for ScanCheckpoint.
absl::StatusOr<ConfigFile> ReadConfigFile(Storage& storage, const std::string& checkpoint,
                                          std::string_view name = "config.json");

inline constexpr std::string_view kWeightsKey = "transformers_weights";

// The file or index that the config names under that key, relative to `folder`. Unset if the config
// is absent, may not be read or names none.
absl::StatusOr<std::optional<std::string>> ConfiguredWeights(Storage& storage,
                                                             const std::string& folder);

}  // namespace weightlift
