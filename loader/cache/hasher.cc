#include "loader/cache/hasher.h"

#include <isa-l/crc.h>
#include <isa-l/crc64.h>
#include <openssl/evp.h>

#include <algorithm>

#include "absl/strings/escaping.h"
#include "base/fork_lock.h"
#include "base/status.h"
#include "base/units.h"

namespace weightlift {
namespace {

bool IsCrc(HashAlgorithm algorithm) { return algorithm >= HashAlgorithm::kCrc32; }

// ISA-L's function takes a 32-bit length, and leaves the inversions to its caller.
uint32_t ExtendCrc32c(uint32_t crc, std::span<const unsigned char> bytes) {
  while (!bytes.empty()) {
    const size_t count = std::min<size_t>(bytes.size(), kGiB);
    crc = ~crc32_iscsi(const_cast<unsigned char*>(bytes.data()), static_cast<int>(count), ~crc);
    bytes = bytes.subspan(count);
  }
  return crc;
}

}  // namespace

Hasher::Hasher(HashAlgorithm algorithm)
    : algorithm_(algorithm), context_(nullptr, EVP_MD_CTX_free) {
  if (IsCrc(algorithm)) return;
  const ForkLock openssl_providers;
  context_.reset(EVP_MD_CTX_new());
  const EVP_MD* digest = algorithm == HashAlgorithm::kSha256 ? EVP_sha256() : EVP_sha1();
  ok_ = context_ != nullptr && EVP_DigestInit_ex(context_.get(), digest, nullptr) == 1;
}

void Hasher::Add(std::span<const std::byte> bytes) {
  const auto* data = reinterpret_cast<const unsigned char*>(bytes.data());
  if (algorithm_ == HashAlgorithm::kCrc32) {
    crc_ = crc32_gzip_refl(crc_, data, bytes.size());
  } else if (algorithm_ == HashAlgorithm::kCrc32c) {
    crc_ = ExtendCrc32c(crc_, {data, bytes.size()});
  } else if (algorithm_ == HashAlgorithm::kCrc64Nvme) {
    crc_ = crc64_rocksoft_refl(crc_, data, bytes.size());
  } else {
    ok_ = ok_ && EVP_DigestUpdate(context_.get(), data, bytes.size()) == 1;
  }
}

absl::StatusOr<std::string> Hasher::Finish() {
  std::string hash;
  if (IsCrc(algorithm_)) {
    for (int shift = algorithm_ == HashAlgorithm::kCrc64Nvme ? 56 : 24; shift >= 0; shift -= 8) {
      hash += static_cast<char>(crc_ >> shift);
    }
    return hash;
  }
  hash.resize(EVP_MAX_MD_SIZE);
  unsigned int size = 0;
  auto* out = reinterpret_cast<unsigned char*>(hash.data());
  if (!ok_ || EVP_DigestFinal_ex(context_.get(), out, &size) != 1) {
    return absl::InternalError("OpenSSL cannot compute a hash; it may be out of memory");
  }
  hash.resize(size);
  return hash;
}

absl::StatusOr<PublishedHash> Hasher::FinishAsHex() {
  WL_ASSIGN_OR_RETURN(const std::string bytes, Finish());
  return PublishedHash{absl::BytesToHexString(bytes), algorithm_};
}

}  // namespace weightlift
