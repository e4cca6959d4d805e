#include "loader/plan/replicas.h"

#include <utility>

#include "absl/container/flat_hash_map.h"

namespace weightlift {

std::vector<Replicas> ReplicasOf(const Cut& cut, Range devices) {
  std::vector<Replicas> all;
  // Two shards of a cut are the same or disjoint, so one element tells them apart.
  absl::flat_hash_map<Dims, size_t> by_corner;
  for (uint32_t device = devices.begin; device < devices.end; ++device) {
    Shard shard = cut.ShardOn(device);
    if (shard.fills.empty()) continue;
    const auto [known, is_new] = by_corner.try_emplace(shard.fills.front().from, all.size());
    if (is_new) all.push_back({.shard = std::move(shard)});
    all[known->second].devices.push_back(device);
  }
  return all;
}

}  // namespace weightlift
