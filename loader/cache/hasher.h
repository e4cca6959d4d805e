#pragma once

#include <openssl/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "loader/storage/published_hash.h"

namespace weightlift {

// The hash of bytes that come piece by piece.
class Hasher {
 public:
  // For kGitBlob, the caller adds Git's header first.
  explicit Hasher(HashAlgorithm algorithm = HashAlgorithm::kSha256);

  void Add(std::span<const std::byte> bytes);
  // One of these is called, once. The first gives the hash's bytes, a CRC's highest first.
  absl::StatusOr<std::string> Finish();
  absl::StatusOr<PublishedHash> FinishAsHex();

 private:
  HashAlgorithm algorithm_;
  uint64_t crc_ = 0;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_;  // Null for a CRC.
  bool ok_ = true;
};

}  // namespace weightlift
