#include "loader/plan/replicas.h"

#include <utility>

#include "absl/container/flat_hash_map.h"

namespace weightlift {

std::vector<Replicas> ReplicasOf(const Cut& cut, Range devices) {
  std::vector<Replicas> all;
  // The first box tells the shards of a cut apart.
  absl::flat_hash_map<std::pair<Dims, Dims>, size_t> by_box;
  for (uint32_t device = devices.begin; device < devices.end; ++device) {
    Shard shard = cut.ShardOn(device);
    if (shard.fills.empty()) continue;
    const Fill& first = shard.fills.front();
    const auto [known, is_new] = by_box.try_emplace({first.from, first.extent}, all.size());
    if (is_new) all.push_back({.shard = std::move(shard)});
    all[known->second].devices.push_back(device);
  }
  return all;
}

}  // namespace weightlift
