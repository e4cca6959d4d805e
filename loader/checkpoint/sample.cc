#include "loader/checkpoint/sample.h"

#include <xxhash.h>

#include <algorithm>

#include "loader/base/parallel.h"
#include "loader/base/status.h"
#include "loader/base/units.h"

namespace weightlift {
namespace {

constexpr uint64_t kWindowBytes = 512;
constexpr uint64_t kFewestWindows = 16;
constexpr uint64_t kMostWindows = 512;

// The window about the middle of the `i`th of `count` equal stretches of `piece`.
ByteRange Window(const ByteRange& piece, uint64_t i, uint64_t count) {
  const uint64_t middle = piece.offset + piece.bytes / (2 * count) * (2 * i + 1);
  const uint64_t page = RoundDown(middle, kPageBytes);
  const uint64_t low = std::max(page, piece.offset);
  const uint64_t high = std::min(page + kPageBytes, piece.offset + piece.bytes);
  const uint64_t bytes = std::min(kWindowBytes, high - low);
  return {std::clamp(middle - std::min(middle, bytes / 2), low, high - bytes), bytes};
}

}  // namespace

std::vector<std::vector<ByteRange>> PiecesByFile(std::span<const StoredTensor> tensors,
                                                 size_t files) {
  std::vector<std::vector<ByteRange>> pieces(files);
  for (const StoredTensor& tensor : tensors) {
    for (const Piece& piece : tensor.pieces) {
      pieces[piece.file].push_back(
          {piece.offset, ElementCount(piece.shape) * DTypeBits(tensor.dtype) / 8});
    }
  }
  for (std::vector<ByteRange>& ranges : pieces) std::ranges::sort(ranges, {}, &ByteRange::offset);
  return pieces;
}

std::vector<ByteRange> SampleWindows(std::span<const ByteRange> pieces) {
  std::vector<ByteRange> windows;
  if (pieces.size() > kMostWindows) {
    // One piece of each run, picked by hash: a fixed step could meet the same kind of tensor in
    // every layer and miss all others.
    for (uint64_t i = 0; i < kMostWindows; ++i) {
      const uint64_t first = i * pieces.size() / kMostWindows;
      const uint64_t run = (i + 1) * pieces.size() / kMostWindows - first;
      windows.push_back(Window(pieces[first + XXH3_64bits(&i, sizeof(i)) % run], 0, 1));
    }
    return windows;
  }
  uint64_t total = 0;
  for (const ByteRange& piece : pieces) total += piece.bytes;
  // Large pieces get more, so that a file of few tensors is still sampled all along.
  const uint64_t stretch = std::max(kWindowBytes, total / kFewestWindows);
  for (const ByteRange& piece : pieces) {
    const uint64_t count = CeilDiv(piece.bytes, stretch);
    for (uint64_t i = 0; i < count; ++i) windows.push_back(Window(piece, i, count));
  }
  return windows;
}

absl::StatusOr<uint64_t> HashSample(const File& file, std::span<const ByteRange> pieces,
                                    size_t files, const std::function<void()>& on_progress) {
  const std::vector<ByteRange> windows = SampleWindows(pieces);
  std::vector<std::byte> sample(windows.size() * kWindowBytes);
  const int threads = static_cast<int>(CeilDiv(kConcurrentReads, files));
  WL_RETURN_IF_ERROR(ParallelFor(windows.size(), threads, [&](size_t i) {
    WL_RETURN_IF_ERROR(file.ReadInto(
        windows[i].offset, std::span(sample).subspan(i * kWindowBytes, windows[i].bytes)));
    if (on_progress) on_progress();
    return absl::OkStatus();
  }));
  return XXH3_64bits(sample.data(), sample.size());
}

}  // namespace weightlift
