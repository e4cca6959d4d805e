// Chunks: the wire layout of the bytes that one host gets from one block.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "loader/plan/wants.h"

namespace weightlift {

// The size of `copy` in a message: the smaller of its source and its result.
inline uint64_t WireBytes(const StridedCopy& copy) {
  return std::min(copy.bytes(), copy.ResultBytes());
}

// The payload of one message: a host's block copies end to end, with each byte once however many of
// its devices want it. If they cover a contiguous range of the block, it is that range as stored. A
// chunk is never larger than a slot. Packing does the casts that narrow, and unpacking the rest.
class Chunk {
 public:
  // `block_copies` are all that one host wants of a block, in order, and outlive this. Not empty.
  explicit Chunk(std::vector<const BlockCopy*> block_copies);

  uint64_t bytes() const { return bytes_; }
  // The range of the block that the copies span. If is_contiguous(), the chunk is these bytes.
  Range hull() const { return hull_; }
  bool is_contiguous() const { return bytes_ == hull_.size(); }

  // The ranges of the block that make up the chunk as they are, if there are at most `most`. Else
  // none, and it needs packing.
  std::vector<Range> Runs(size_t most) const;
  // Whether unpacking casts nothing, so that the chunk can be read back from the shards.
  bool IsReversible() const;

  // The sender's copies, from the block to the chunk. Only for a chunk that is not contiguous.
  std::vector<BlockCopy> Packing() const;
  // The receiver's copies, from the chunk to the shards.
  std::vector<BlockCopy> Unpacking() const;

 private:
  std::vector<const BlockCopy*> block_copies_;
  Range hull_;
  uint64_t bytes_ = 0;
};

// A chunk and the hosts that all get it, in rising order.
struct OutgoingChunk {
  Chunk chunk;
  std::vector<uint32_t> hosts;
};

// Every host that wants any of `block_copies` is in exactly one of the results.
std::vector<OutgoingChunk> SplitIntoChunks(std::span<const BlockCopy> block_copies);

}  // namespace weightlift
