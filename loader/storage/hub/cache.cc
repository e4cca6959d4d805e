#include "loader/storage/hub/cache.h"

#include <unistd.h>

#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/small_file.h"
#include "loader/cache/cache_writer.h"
#include "loader/cache/hashes.h"

namespace weightlift {
namespace {

std::optional<uint64_t> ReadableSize(const std::string& path) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(path, error);
  if (error || access(path.c_str(), R_OK) != 0) return std::nullopt;
  return size;
}

}  // namespace

HubCache::HubCache(const std::string& root, const HubAddress& address)
    : folder_(absl::StrCat(root.empty() ? "/dev/null" : root, "/models--",
                           absl::StrReplaceAll(address.model, {{"/", "--"}}))),
      revision_(address.revision) {}

std::optional<std::string> HubCache::Commit() const {
  std::string commit = ReadSmallFile(absl::StrCat(folder_, "/refs/", revision_)).value_or("");
  absl::StripAsciiWhitespace(&commit);
  if (!IsHexHash(commit)) return std::nullopt;
  return commit;
}

std::optional<HubFiles> HubCache::Listing() const {
  return ParseHubCachedListing(
      ReadSmallFile(absl::StrCat(folder_, "/trees/", revision_, ".json")).value_or(""));
}

HubFiles HubCache::Fetched() const {
  const std::string snapshot = PathOf("");
  HubFiles files;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(snapshot, error), end;
       !error && entry != end; entry.increment(error)) {
    std::error_code leads_nowhere;
    if (entry->is_directory(leads_nowhere)) continue;
    const std::string file = entry->path().native().substr(snapshot.size());
    files.emplace(file, HubFile{SizeOf(file).value_or(0), HashOfLinkedBlob(entry->path())});
  }
  return error ? HubFiles() : files;
}

std::string HubCache::PathOf(const std::string& file) const {
  return absl::StrCat(folder_, "/snapshots/", revision_, "/", file);
}

std::optional<uint64_t> HubCache::SizeOf(const std::string& file) const {
  return ReadableSize(PathOf(file));
}

std::string HubCache::CopyOf(const std::string& file, const HubFile& listed) const {
  if (SizeOf(file) == listed.size) return PathOf(file);
  const std::string blob = absl::StrCat(folder_, "/blobs/", listed.hash.hex);
  return !listed.hash.empty() && ReadableSize(blob) == listed.size ? blob : "";
}

CachePlace HubCache::PlaceOf(const std::string& file, const PublishedHash& hash) const {
  const size_t slash = folder_.rfind('/');
  return {.folder = folder_ + "/blobs",
          .name = hash.hex,
          .partial_name = hash.hex + ".weightlift.incomplete",
          .lock = absl::StrCat(folder_.substr(0, slash), "/.locks", folder_.substr(slash), "/",
                               hash.hex, ".lock"),
          .link = PathOf(file)};
}

absl::Status HubCache::SetCommit(const std::string& commit) const {
  if (Commit() == commit) return absl::OkStatus();
  return WriteAtomically(absl::StrCat(folder_, "/refs/", revision_), commit);
}

}  // namespace weightlift
