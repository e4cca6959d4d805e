#include "loader/pipeline/block_router.h"

#include <algorithm>
#include <cstdint>
#include <utility>

namespace weightlift {
namespace {

Block PopFront(std::deque<Block>& blocks) {
  Block block = std::move(blocks.front());
  blocks.pop_front();
  return block;
}

}  // namespace

std::vector<NumaNode> PlaceLanes(size_t lanes, std::span<const NumaNode> devices,
                                 std::map<int, size_t> cores_by_node) {
  std::vector<NumaNode> placed;
  for (size_t turn = 0; turn < lanes * devices.size() && placed.size() < lanes; ++turn) {
    const NumaNode node = devices[turn % devices.size()];
    if (!node.has_value() || cores_by_node[*node] == 0) continue;
    --cores_by_node[*node];
    placed.push_back(node);
  }
  // Neighbours in the ring share huge pages.
  std::ranges::sort(placed);
  placed.resize(lanes);
  return placed;
}

BlockRouter::BlockRouter(std::function<std::optional<Block>()> next, std::vector<NumaNode> devices,
                         std::span<const NumaNode> lanes)
    : next_(std::move(next)), devices_(std::move(devices)) {
  for (const NumaNode node : lanes) {
    if (node.has_value()) waiting_.try_emplace(node);
  }
}

std::optional<Block> BlockRouter::Next(NumaNode node) {
  if (waiting_.size() < 2) return next_();
  if (node.has_value() && !waiting_[node].empty()) return PopFront(waiting_[node]);
  while (std::optional<Block> block = next_()) {
    const NumaNode home = HomeOf(*block);
    if (!node.has_value() || !home.has_value() || home == node) return block;
    std::deque<Block>& waiting = waiting_[home];
    waiting.push_back(*std::move(block));
    if (waiting.size() > kMaxWaiting) return PopFront(waiting);
  }
  for (auto& [other, waiting] : waiting_) {
    if (!waiting.empty()) return PopFront(waiting);
  }
  return std::nullopt;
}

NumaNode BlockRouter::HomeOf(const Block& block) const {
  NumaNode home;
  uint64_t most = 0;
  for (const auto& [node, waiting] : waiting_) {
    uint64_t bytes = 0;
    for (const Put& put : block.puts) {
      if (devices_[put.device] == node) bytes += put.copy.ResultBytes();
    }
    if (bytes >= most) home = bytes > most ? node : std::nullopt;
    most = std::max(most, bytes);
  }
  return home;
}

}  // namespace weightlift
