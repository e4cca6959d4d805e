#include "loader/plan/replicas.h"

#include <array>

#include "absl/container/flat_hash_map.h"

namespace weightlift {

std::vector<Replicas> ReplicasOf(const ShardSpec& spec, Range devices) {
  std::vector<Replicas> all;
  absl::flat_hash_map<std::array<Dims, 5>, size_t> known_boxes;
  for (uint32_t device = devices.begin; device < devices.end; ++device) {
    if (!spec.IsOn(device)) continue;
    const Shard shard = spec.ShardOn(device);
    for (const Fill& fill : shard.fills) {
      Dims view;
      if (fill.view != nullptr) {
        view = fill.view->strides;
        view.insert(view.end(), {fill.view->index, static_cast<uint64_t>(fill.view->dtype)});
      }
      const auto [known, is_new] =
          known_boxes.try_emplace({fill.from, fill.extent, fill.to, shard.shape, view}, all.size());
      if (is_new) all.push_back({.fill = fill, .shard_shape = shard.shape});
      all[known->second].devices.push_back(device);
    }
  }
  return all;
}

}  // namespace weightlift
