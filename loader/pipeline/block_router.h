// Which NUMA node each lane runs on, and which blocks it takes there.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "loader/plan/block_stream.h"

namespace weightlift {

// A NUMA node of the host. None for a device that is near to none, or a lane that is not bound.
using NumaNode = std::optional<int>;

// The node of each of `lanes`. They are dealt to the devices' nodes in turn, at most one to a core.
// Those that are left over have none.
std::vector<NumaNode> PlaceLanes(size_t lanes, std::span<const NumaNode> devices,
                                 std::map<int, size_t> cores_by_node);

// A NUMA-aware dispatcher of blocks. It hands out each block of a pass once, where it can to a lane
// on the node whose devices take most of it. No lane waits for another: one that finds no block for
// its own node takes any. For one thread at a time.
class BlockRouter {
 public:
  // How many blocks are set aside for a node at most. It bounds how far lanes drift apart.
  static constexpr size_t kMaxWaiting = 256;

  // `next` gives the pass's blocks in order, and then nothing.
  BlockRouter(std::function<std::optional<Block>()> next, std::vector<NumaNode> devices,
              std::span<const NumaNode> lanes);

  // The next block for a lane on `node`. Nothing once all are handed out.
  std::optional<Block> Next(NumaNode node);

 private:
  // Of the nodes that have lanes, the one whose devices take most of `block`. None for a tie.
  NumaNode HomeOf(const Block& block) const;

  const std::function<std::optional<Block>()> next_;
  const std::vector<NumaNode> devices_;
  // The blocks set aside for each node that has lanes.
  std::map<NumaNode, std::deque<Block>> waiting_;
};

}  // namespace weightlift
