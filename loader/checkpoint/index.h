// Reads an index: the JSON file that says which file holds which tensor.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "loader/checkpoint/save_record.h"
#include "loader/storage/storage.h"

namespace weightlift {

// An index whose file names have been checked.
struct Index {
  std::string path;
  // The weight files, at least one: sorted, unique, and relative to the index's folder.
  std::vector<std::string> files;
  // For each tensor, the position of its file in `files`.
  absl::flat_hash_map<std::string, uint32_t> file_of;
  // The size that the index claims. Writers disagree on what this counts.
  std::optional<uint64_t> total_size;
  // Empty unless weightlift has saved it.
  SaveRecord record;
};

// `name` without "." and doubled slashes. Unset unless it names something below a folder.
std::optional<std::string> ConfineToFolder(std::string_view name);

// A bad index is a refusal with its path, the cause and the cure.
absl::StatusOr<Index> ReadIndex(Storage& storage, const std::string& path);

}  // namespace weightlift
