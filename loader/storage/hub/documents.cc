#include "loader/storage/hub/documents.h"

#include <simdjson.h>

#include <string_view>

#include "loader/storage/hub/hub_address.h"

namespace weightlift {
namespace {

template <typename Found, typename T>
bool Take(const Found& found, T& value) {
  return found.get(value) == simdjson::SUCCESS;
}

}  // namespace

std::optional<std::string> ParseHubCommit(const std::string& json) {
  simdjson::dom::parser parser;
  std::string_view commit;
  if (!Take(parser.parse(json)["sha"], commit) || !IsCommitHash(commit)) return std::nullopt;
  return std::string(commit);
}

std::optional<HubFiles> ParseHubPage(const std::string& json) {
  simdjson::dom::parser parser;
  simdjson::dom::array entries;
  if (!Take(parser.parse(json), entries)) return std::nullopt;
  HubFiles files;
  for (const simdjson::dom::element entry : entries) {
    std::string_view type;
    std::string_view path;
    uint64_t size = 0;
    if (!Take(entry["type"], type) || !Take(entry["path"], path)) return std::nullopt;
    if (type != "file") continue;
    if (!Take(entry["lfs"]["size"], size) && !Take(entry["size"], size)) return std::nullopt;
    files.emplace(path, size);
  }
  return files;
}

std::optional<HubFiles> ParseHubCachedListing(const std::string& json) {
  simdjson::dom::parser parser;
  simdjson::dom::element top;
  simdjson::dom::object entries;
  uint64_t format = 0;
  if (!Take(parser.parse(json), top) || !Take(top["format_version"], format) || format != 1 ||
      !Take(top["files"], entries)) {
    return std::nullopt;
  }
  HubFiles files;
  for (const auto [path, entry] : entries) {
    uint64_t size = 0;
    if (!Take(entry["lfs_size"], size) && !Take(entry["size"], size)) return std::nullopt;
    files.emplace(path, size);
  }
  return files;
}

}  // namespace weightlift
