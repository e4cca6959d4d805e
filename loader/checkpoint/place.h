// From the path that a user gives to the folder in which the checkpoint's files are named.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/storage/storage.h"

namespace weightlift {

// The folder that a checkpoint's path leads to, and what is in it.
struct Place {
  std::string folder;
  // The name of the file that the path leads to. Empty if it leads to a folder.
  std::string file;
  // The folder's names, sorted. Empty if the path names a file and its folder cannot be listed.
  std::vector<std::string> listing;

  bool is_index() const { return file.ends_with(".json"); }
};

// A repository's folder in a Hugging Face cache stands for its current snapshot.
absl::StatusOr<Place> FindPlace(Storage& storage, const std::string& checkpoint);

// Storage::Open, with advice added to a NOT_FOUND for a local path.
absl::StatusOr<std::unique_ptr<File>> OpenWithCure(Storage& storage, const std::string& path);

}  // namespace weightlift
