// The JSON of the Hub's API and of its cache. Each function gives nothing for a malformed document.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "loader/storage/storage.h"

namespace weightlift {

// What a listing says of a file. The hash also names its blob in the cache.
struct HubFile {
  uint64_t size = 0;
  PublishedHash hash;

  bool operator==(const HubFile&) const = default;
};

// The files of a commit, by path.
using HubFiles = std::map<std::string, HubFile, std::less<>>;

// The commit that a model's description is of.
std::optional<std::string> ParseHubCommit(const std::string& json);

// One page of the API's listing.
std::optional<HubFiles> ParseHubPage(const std::string& json);

// The whole listing, as huggingface_hub keeps it under trees/.
std::optional<HubFiles> ParseHubCachedListing(const std::string& json);

}  // namespace weightlift
