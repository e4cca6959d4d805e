#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace weightlift {

// kGitBlob is the SHA-1 that Git gives a file, which also covers its size.
enum class HashAlgorithm : uint8_t { kSha256, kSha1, kGitBlob, kCrc32, kCrc32c, kCrc64Nvme };

// A hash of a whole file that its store has given.
struct PublishedHash {
  // In lower-case hexadecimal. Empty if there is none.
  std::string hex;
  HashAlgorithm algorithm = HashAlgorithm::kSha256;

  // Both give no hash for what is malformed. Parse reads what Text gives.
  static PublishedHash Parse(std::string_view text);
  static PublishedHash FromBase64(HashAlgorithm algorithm, std::string_view base64);

  bool empty() const { return hex.empty(); }
  // "sha256:HEX", or empty.
  std::string Text() const;

  bool operator==(const PublishedHash&) const = default;
};

// As in Text, and in S3's headers.
std::string_view NameOf(HashAlgorithm algorithm);

}  // namespace weightlift
