// The JSON of the Hub's API and of its cache. Each function gives nothing for a malformed document.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

namespace weightlift {

// The files of a commit, with their sizes.
using HubFiles = std::map<std::string, uint64_t, std::less<>>;

// The commit that a model's description is of.
std::optional<std::string> ParseHubCommit(const std::string& json);

// One page of the API's listing.
std::optional<HubFiles> ParseHubPage(const std::string& json);

// The whole listing, as huggingface_hub keeps it under trees/.
std::optional<HubFiles> ParseHubCachedListing(const std::string& json);

}  // namespace weightlift
