#include "loader/pipeline/digest.h"

#include <openssl/evp.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "base/parallel.h"
#include "base/status.h"
#include "base/units.h"

namespace weightlift {
namespace {

constexpr uint64_t kChunkBytes = kMiB;
constexpr int kMaxThreads = 32;

absl::Status Hashed(int result) {
  return result == 1
             ? absl::OkStatus()
             : absl::InternalError("OpenSSL cannot compute SHA-256; it may be out of memory");
}

}  // namespace

absl::StatusOr<std::string> DigestShards(const Weights& weights, Progress& progress,
                                         const std::stop_token& stop) {
  const size_t targets = weights.plan().plan().sharding().targets.size();
  const size_t shards = targets * weights.devices().size();
  std::string digests(shards * kDigestBytes, '\0');
  const auto digest = [&](size_t shard) -> absl::Status {
    const uint32_t device = shard / targets;
    const uint32_t target = shard % targets;
    const uint64_t bytes = weights.plan().ShardBytes(target, device);
    const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash(EVP_MD_CTX_new(),
                                                                       EVP_MD_CTX_free);
    WL_RETURN_IF_ERROR(Hashed(EVP_DigestInit_ex(hash.get(), EVP_sha256(), nullptr)));
    std::vector<std::byte> chunk(std::min(bytes, kChunkBytes));
    for (uint64_t at = 0; at < bytes; at += chunk.size(), ++progress.steps) {
      if (stop.stop_requested()) return absl::CancelledError("the load was cancelled");
      chunk.resize(std::min(bytes - at, kChunkBytes));
      WL_RETURN_IF_ERROR(
          weights.devices()[device]->Read(weights.ShardAddress(target, device) + at, chunk));
      WL_RETURN_IF_ERROR(Hashed(EVP_DigestUpdate(hash.get(), chunk.data(), chunk.size())));
    }
    auto* out = reinterpret_cast<unsigned char*>(&digests[shard * kDigestBytes]);
    return Hashed(EVP_DigestFinal_ex(hash.get(), out, nullptr));
  };
  WL_RETURN_IF_ERROR(ParallelFor(shards, std::min(UsableCores(), kMaxThreads), digest));
  return digests;
}

}  // namespace weightlift
