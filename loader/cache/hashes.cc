#include "loader/cache/hashes.h"

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "loader/checkpoint/hash_cache.h"

namespace weightlift {
namespace {

constexpr int kMostLinksToBlob = 8;

// Empty if the file's identity may outlast a change.
std::string KeyOfPass(const File& file, const PublishedHash& hash) {
  const File* local = file.local_copy();
  if (local == nullptr || hash.empty() || local->stamp().empty() || local->in_memory()) {
    return "";
  }
  return absl::StrCat(local->identity(), " matches ", hash.hex);
}

}  // namespace

bool IsHexHash(std::string_view text) {
  return (text.size() == 40 || text.size() == 64) &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// The first such link counts. A blob may itself be a link, to a name that is another kind of hash.
PublishedHash HashOfLinkedBlob(const std::string& path) {
  std::filesystem::path at = path;
  for (int links = 0; links < kMostLinksToBlob; ++links) {
    std::error_code no_link;
    const std::filesystem::path target = std::filesystem::read_symlink(at, no_link);
    if (no_link) break;
    std::string_view rest = target.native();
    int ups = 0;
    while (absl::ConsumePrefix(&rest, "../")) ++ups;
    if (ups >= 2 && absl::ConsumePrefix(&rest, "blobs/") && IsHexHash(rest)) {
      return {std::string(rest),
              rest.size() == 40 ? HashAlgorithm::kGitBlob : HashAlgorithm::kSha256};
    }
    at = at.parent_path() / target;
  }
  return {};
}

PublishedHash HashToCheck(Storage& storage, const File& file, std::string_view recorded) {
  const PublishedHash hash = storage.HashOf(file);
  return hash.empty() ? PublishedHash::Parse(recorded) : hash;
}

bool HasPassed(const File& file, const PublishedHash& hash) {
  const std::string key = KeyOfPass(file, hash);
  return !key.empty() && HashCache().Find(key).has_value();
}

void RememberPassed(const File& file, const PublishedHash& hash) {
  if (const std::string key = KeyOfPass(file, hash); !key.empty()) HashCache().Add(key, 1);
}

}  // namespace weightlift
