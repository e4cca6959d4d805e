// Decides which files make up the checkpoint, from their names and the index.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/index.h"
#include "loader/storage/storage.h"

namespace weightlift {

// The files that make up a checkpoint.
struct Selection {
  std::string folder;
  // Relative to the folder, and not empty. They begin with the index's files, in its order.
  std::vector<std::string> files;
  std::optional<Index> index;
  std::vector<std::string> warnings;
  // Why files may be missing though none is seen to be. Empty if the names rule that out.
  std::string doubt;
};

// Opens no weights. The rules are in docs/checkpoints.md.
absl::StatusOr<Selection> SelectFiles(Storage& storage, const std::string& checkpoint,
                                      std::string_view variant);

}  // namespace weightlift
