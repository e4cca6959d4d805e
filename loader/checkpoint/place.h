// From the path that a user gives to the folder in which the checkpoint's files are named.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/storage/storage.h"

namespace weightlift {

struct Place {
  std::string folder;
  // Of the file that the path names. Empty if it names a folder.
  std::string file;
  // The folder's names, sorted. Empty if the path names a file and its folder cannot be listed.
  std::vector<std::string> listing;

  bool is_index() const { return file.ends_with(".json"); }
};

// A repository's folder in a Hugging Face cache stands for its current snapshot.
absl::StatusOr<Place> FindPlace(Storage& storage, const std::string& checkpoint);

// Storage::Open, with a cure added to a refusal.
absl::StatusOr<std::unique_ptr<File>> OpenWithCure(Storage& storage, const std::string& path);

}  // namespace weightlift
