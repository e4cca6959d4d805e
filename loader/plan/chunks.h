// How a host's bytes of a block lie in a message.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "loader/plan/wants.h"

namespace weightlift {

// What a copy comes to in a message: the narrower of its two sides.
inline uint64_t WireBytes(const StridedCopy& copy) {
  return std::min(copy.bytes(), copy.ResultBytes());
}

// One host's portions of a block, one after another, with each byte once however many of its
// devices want it. Where they are a stretch of the block with no gap, it is that stretch as it is.
// A parcel is never larger than a slot. Packing does the casts that narrow, and unpacking the rest.
class Chunk {
 public:
  // They are all that a host wants of a block, in order, and outlive this. At least one.
  explicit Chunk(std::vector<const BlockCopy*> block_copies);

  uint64_t bytes() const { return bytes_; }
  // In the block. If it is a stretch, the parcel is these bytes.
  Range hull() const { return hull_; }
  bool is_stretch() const { return bytes_ == hull_.size(); }

  // From the block to a parcel that is not a stretch.
  std::vector<BlockCopy> Packing() const;
  // From the parcel to the shards.
  std::vector<BlockCopy> Unpacking() const;

 private:
  std::vector<const BlockCopy*> block_copies_;
  Range hull_;
  uint64_t bytes_ = 0;
};

// A parcel and the hosts that all get it, in rising order.
struct OutgoingChunk {
  Chunk chunk;
  std::vector<uint32_t> hosts;
};

// Every host that wants any of `block_copies` is in one of them.
std::vector<OutgoingChunk> SplitIntoChunks(std::span<const BlockCopy> block_copies);

}  // namespace weightlift
