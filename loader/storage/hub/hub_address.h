// Addresses of the form "hf://[models/][org/]model[@revision][/path]".
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace weightlift {

// A parsed hf:// address: a model, a revision and a path within it.
struct HubAddress {
  // "org/model" or "model".
  std::string model;
  // Decoded. It and `path` have no empty part, "." or "..", and so are safe under a local folder.
  std::string revision = "main";
  // Empty for the top folder.
  std::string path;

  // Whether the revision is resolved to a commit hash.
  bool resolved() const;
  // Requires pinned().
  std::string Text() const;
};

// Two names are an organisation and its model, so a path in a model that has none needs a revision
// before it. A revision ends at a slash, except in "refs/KIND/NAME"; "%2F" stands for any other.
// INVALID_ARGUMENT if it is malformed.
absl::StatusOr<HubAddress> ParseHubAddress(std::string_view address);

}  // namespace weightlift
