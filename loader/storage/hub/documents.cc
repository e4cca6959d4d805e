#include "loader/storage/hub/documents.h"

#include <simdjson.h>

#include <string_view>

#include "absl/strings/str_cat.h"
#include "loader/cache/hashes.h"

namespace weightlift {
namespace {

template <typename Found, typename T>
bool Take(const Found& found, T& value) {
  return found.get(value) == simdjson::SUCCESS;
}

// A large file's id is that of its pointer, not of its contents. The Hub masks the hashes of gated
// models for those who have no access.
template <typename Found>
PublishedHash HashAmong(bool is_large, const Found& sha256, const Found& git_id) {
  std::string_view hex;
  if (!Take(is_large ? sha256 : git_id, hex)) return {};
  return PublishedHash::Parse(absl::StrCat(is_large ? "sha256:" : "git:", hex));
}

}  // namespace

std::optional<std::string> ParseHubCommit(const std::string& json) {
  simdjson::dom::parser parser;
  std::string_view commit;
  if (!Take(parser.parse(json)["sha"], commit) || !IsHexHash(commit)) return std::nullopt;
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
    const bool is_large = Take(entry["lfs"]["size"], size);
    if (!is_large && !Take(entry["size"], size)) return std::nullopt;
    files.emplace(path, HubFile{size, HashAmong(is_large, entry["lfs"]["oid"], entry["oid"])});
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
    const bool is_large = Take(entry["lfs_size"], size);
    if (!is_large && !Take(entry["size"], size)) return std::nullopt;
    files.emplace(path, HubFile{size, HashAmong(is_large, entry["lfs_sha256"], entry["blob_id"])});
  }
  return files;
}

}  // namespace weightlift
