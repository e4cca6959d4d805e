#include "loader/pipeline/digest.h"

#include <algorithm>
#include <vector>

#include "base/parallel.h"
#include "base/status.h"
#include "base/units.h"
#include "loader/cache/hasher.h"

namespace weightlift {
namespace {

constexpr uint64_t kChunkBytes = kMiB;
constexpr int kMaxThreads = 32;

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
    Hasher hasher;
    std::vector<std::byte> chunk(std::min(bytes, kChunkBytes));
    for (uint64_t at = 0; at < bytes; at += chunk.size(), ++progress.steps) {
      if (stop.stop_requested()) return absl::CancelledError("the load was cancelled");
      chunk.resize(std::min(bytes - at, kChunkBytes));
      WL_RETURN_IF_ERROR(
          weights.devices()[device]->Read(weights.ShardAddress(target, device) + at, chunk));
      hasher.Add(chunk);
    }
    WL_ASSIGN_OR_RETURN(const std::string hash, hasher.Finish());
    hash.copy(&digests[shard * kDigestBytes], kDigestBytes);
    return absl::OkStatus();
  };
  WL_RETURN_IF_ERROR(ParallelFor(shards, std::min(UsableCores(), kMaxThreads), digest));
  return digests;
}

}  // namespace weightlift
