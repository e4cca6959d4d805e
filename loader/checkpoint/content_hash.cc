#include "loader/checkpoint/content_hash.h"

#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <optional>

#include "base/parallel.h"
#include "base/status.h"
#include "base/units.h"
#include "loader/checkpoint/hash_cache.h"
#include "loader/checkpoint/header.h"

namespace weightlift {
namespace {

// A file's hash is that of its chunks' hashes, so that they can be read in any order.
constexpr uint64_t kHashChunkBytes = kMiB;

absl::StatusOr<uint64_t> HashChunks(const File& file, int threads, const std::stop_token& stop,
                                    const std::function<void()>& on_progress) {
  std::vector<uint64_t> hashes(CeilDiv(file.size(), kHashChunkBytes));
  std::atomic<size_t> next = 0;
  const auto read_chunks = [&](size_t /*thread*/) -> absl::Status {
    std::vector<std::byte> buffer(std::min(file.size(), kHashChunkBytes));
    for (size_t i = next++; i < hashes.size(); i = next++) {
      if (stop.stop_requested()) return absl::CancelledError("the load was cancelled");
      const uint64_t offset = i * kHashChunkBytes;
      const auto chunk = std::span(buffer).first(std::min(kHashChunkBytes, file.size() - offset));
      if (absl::Status read = file.ReadInto(offset, chunk); !read.ok()) {
        next = hashes.size();
        return read;
      }
      hashes[i] = XXH3_64bits(chunk.data(), chunk.size());
      if (on_progress) on_progress();
    }
    return absl::OkStatus();
  };
  WL_RETURN_IF_ERROR(ParallelFor(std::min<size_t>(threads, hashes.size()), threads, read_chunks));
  WL_RETURN_IF_ERROR(file.CheckUnchanged());
  return XXH3_64bits(hashes.data(), hashes.size() * sizeof(uint64_t));
}

}  // namespace

absl::StatusOr<std::vector<uint64_t>> HashContents(std::span<const File* const> files,
                                                   const std::stop_token& stop,
                                                   const std::function<void()>& on_progress) {
  const HashCache cache;
  std::vector<uint64_t> hashes(files.size());
  std::vector<size_t> unknown;
  // Without a stamp that every write moves, an identity may outlast a change.
  const auto memorable = [](const File& file) {
    return !file.stamp().empty() && !file.in_memory();
  };
  for (size_t i = 0; i < files.size(); ++i) {
    const std::optional<uint64_t> known =
        memorable(*files[i]) ? cache.Find(files[i]->identity()) : std::nullopt;
    if (known) {
      hashes[i] = *known;
    } else {
      unknown.push_back(i);
    }
  }
  WL_RETURN_IF_ERROR(ParallelFor(unknown.size(), kConcurrentReads, [&](size_t n) -> absl::Status {
    const File& file = *files[unknown[n]];
    const int threads = static_cast<int>(CeilDiv(kConcurrentReads, unknown.size()));
    WL_ASSIGN_OR_RETURN(hashes[unknown[n]], HashChunks(file, threads, stop, on_progress));
    if (memorable(file)) cache.Add(file.identity(), hashes[unknown[n]]);
    return absl::OkStatus();
  }));
  return hashes;
}

}  // namespace weightlift
