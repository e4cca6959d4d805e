// Hashes a little of every tensor, to tell apart files whose headers are the same.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "loader/storage/storage.h"

namespace weightlift {

// The reads that a scan or a verification keeps in flight. They wait on storage, not on a core.
inline constexpr int kConcurrentReads = 16;

struct ByteRange {
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

// For each of `files` files, where its pieces lie, in rising order.
std::vector<std::vector<ByteRange>> PiecesByFile(std::span<const StoredTensor> tensors,
                                                 size_t files);

// The windows to sample in a file with these pieces: each within one piece and one page. Every
// piece has one, up to 512 a file. Workers must agree on this, whatever their build.
std::vector<ByteRange> SampleWindows(std::span<const ByteRange> pieces);

// Hashes those windows. `files` is how many are being sampled, which share kConcurrentReads.
absl::StatusOr<uint64_t> HashSample(const File& file, std::span<const ByteRange> pieces,
                                    size_t files, const std::function<void()>& on_progress);

}  // namespace weightlift
