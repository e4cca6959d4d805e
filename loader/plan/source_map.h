// Divides a load's bytes by where they come from: a source peer or storage.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "loader/plan/plan.h"

namespace weightlift {

// An earlier load of the same manifest, whose weights can be a source.
struct Resident {
  Sharding sharding;
  std::vector<HostShape> hosts;
  // By host: whether it can act as a source peer.
  std::vector<bool> serves;
  // Whether a cast overflowed in it. It then serves no tensor that it has cast, so that the new
  // load finds the overflow too.
  bool overflowed = false;
};

// Whether weights that were cast by `held` can stand in for the stored bytes of a load that casts
// by `wanted`. Widening them again loses nothing that the same narrowing would keep.
inline bool CanRebuild(Cast held, Cast wanted) {
  return held.none() || (held.narrows() && held == wanted);
}

// The source id of what only storage has: everything, if nothing is resident.
inline constexpr uint32_t kStorageSource = 0;

// A map from each byte of a load to one source id. Every id but kStorageSource stands for what one
// source peer holds and no earlier one does. Storage can stand in for any source peer.
class SourceMap {
 public:
  // Neither argument is kept.
  SourceMap(const Plan& plan, const std::optional<Resident>& resident);

  uint32_t size() const { return holders_.size(); }

  // The source peers that hold all of `source_id`, as hosts of the resident load in rising order.
  // None for kStorageSource.
  std::span<const uint32_t> HoldersOf(uint32_t source_id) const { return holders_[source_id]; }

  // The size of `source_id` as stored, without padding or gaps.
  uint64_t BytesOf(uint32_t source_id) const { return bytes_[source_id]; }

  // Tensors of one kind are divided alike among the source ids.
  uint32_t KindOf(uint32_t target) const { return kinds_[target]; }
  // The boxes of a tensor of this kind that belong to `source_id`. Null means the whole tensor.
  const std::vector<TensorBox>* BoxesOf(uint32_t source_id, uint32_t kind) const;

 private:
  std::vector<uint32_t> kinds_;                             // By target.
  std::vector<std::vector<uint32_t>> holders_;              // By source id.
  std::vector<uint64_t> bytes_;                             // By source id.
  std::vector<std::vector<std::vector<TensorBox>>> boxes_;  // By source id, then by kind.
};

}  // namespace weightlift
