#include "loader/storage/published_hash.h"

#include <array>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace weightlift {
namespace {

// Each HashAlgorithm's name, and the digits of its hashes.
constexpr auto kAlgorithms = std::to_array<std::pair<std::string_view, size_t>>(
    {{"sha256", 64}, {"sha1", 40}, {"git", 40}, {"crc32", 8}, {"crc32c", 8}, {"crc64nvme", 16}});

}  // namespace

std::string_view NameOf(HashAlgorithm algorithm) {
  return kAlgorithms[static_cast<size_t>(algorithm)].first;
}

PublishedHash PublishedHash::Parse(std::string_view text) {
  const std::pair<std::string_view, std::string> parts =
      absl::StrSplit(text, absl::MaxSplits(':', 1));
  if (parts.second.find_first_not_of("0123456789abcdef") != std::string::npos) return {};
  for (size_t i = 0; i < kAlgorithms.size(); ++i) {
    if (kAlgorithms[i] == std::pair(parts.first, parts.second.size())) {
      return {parts.second, static_cast<HashAlgorithm>(i)};
    }
  }
  return {};
}

PublishedHash PublishedHash::FromBase64(HashAlgorithm algorithm, std::string_view base64) {
  std::string bytes;
  if (!absl::Base64Unescape(base64, &bytes)) return {};
  return Parse(absl::StrCat(NameOf(algorithm), ":", absl::BytesToHexString(bytes)));
}

std::string PublishedHash::Text() const {
  return empty() ? "" : absl::StrCat(NameOf(algorithm), ":", hex);
}

}  // namespace weightlift
