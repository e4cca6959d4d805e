// The config.json beside a checkpoint.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "loader/storage/storage.h"

namespace weightlift {

struct ConfigFile {
  std::string path;
  // Nothing if there is no such file.
  std::optional<std::string> text;
};

// `checkpoint` is as for ScanCheckpoint.
absl::StatusOr<ConfigFile> ReadConfigFile(Storage& storage, const std::string& checkpoint);

}  // namespace weightlift
