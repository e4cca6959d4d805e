// Divides a load's bytes by where they can be had.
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
  // By host.
  std::vector<bool> serves;
  // Then it lends nothing that it has cast, so that the new load finds the overflow too.
  bool overflowed = false;
};

// Whether weights that were cast by `held` can stand in for the stored bytes of a load that casts
// by `wanted`. Widening them again loses nothing that the same narrowing would keep.
inline bool CanRebuild(Cast held, Cast wanted) {
  return held.none() || (held.narrows() && held == wanted);
}

// The supply of what only storage has: everything, if nothing is resident.
inline constexpr uint32_t kStorageSource = 0;

// Each byte of a load belongs to one supply. Every other supply than kStorageSource is what one
// lender holds and no earlier one does. Storage can stand in for any lender.
class SourceMap {
 public:
  // Neither argument is kept.
  SourceMap(const Plan& plan, const std::optional<Resident>& resident);

  uint32_t size() const { return holders_.size(); }

  // The resident load's hosts that lend and hold all of it, in rising order. None for
  // kStorageSource.
  std::span<const uint32_t> HoldersOf(uint32_t source_id) const { return holders_[source_id]; }

  // As stored, without padding or gaps.
  uint64_t BytesOf(uint32_t source_id) const { return bytes_[source_id]; }

  // Tensors of one kind are divided alike.
  uint32_t KindOf(uint32_t target) const { return kinds_[target]; }
  // Null for all of the tensor.
  const std::vector<TensorBox>* BoxesOf(uint32_t source_id, uint32_t kind) const;

 private:
  std::vector<uint32_t> kinds_;                             // By target.
  std::vector<std::vector<uint32_t>> holders_;              // By supply.
  std::vector<uint64_t> bytes_;                             // By supply.
  std::vector<std::vector<std::vector<TensorBox>>> boxes_;  // By supply, then by kind.
};

}  // namespace weightlift
