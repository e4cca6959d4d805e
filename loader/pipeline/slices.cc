#include "loader/pipeline/slices.h"

#include <algorithm>
#include <utility>

namespace weightlift {

namespace {

// The range grows to the end of an element that is cast and begins within `window`.
Block SliceOf(const Block& block, Range window) {
  Block slice{.file = block.file, .range = window};
  for (const Put& put : block.puts) {
    Clip(put.copy, window, [&](StridedCopy part) {
      slice.range.end = std::max(slice.range.end, part.SourceHull().end);
      slice.puts.push_back({.device = put.device, .copy = std::move(part), .target = put.target});
    });
  }
  return slice;
}

}  // namespace

std::vector<Block> SlicesOf(const Block& block, uint64_t bytes) {
  std::vector<Block> slices;
  for (uint64_t at = block.range.begin; at < block.range.end; at = slices.back().range.end) {
    const Range window{.begin = at, .end = std::min(at + bytes, block.range.end)};
    Block& slice = slices.emplace_back(SliceOf(block, window));
    // The puts that do not cast need the rest of that element too.
    if (slice.range != window) slice = SliceOf(block, slice.range);
  }
  return slices;
}

}  // namespace weightlift
