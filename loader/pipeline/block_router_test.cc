#include "loader/pipeline/block_router.h"

#include <random>
#include <set>

#include "base/testing.h"

namespace weightlift {
namespace {

using testing::ElementsAre;

TEST(PlaceLanes, FollowsTheDevicesWithinTheCores) {
  constexpr NumaNode kNone;
  const std::vector<NumaNode> devices = {0, 0, 0, 1};
  EXPECT_THAT(PlaceLanes(4, devices, {{0, 9}, {1, 9}}), ElementsAre(0, 0, 0, 1));
  EXPECT_THAT(PlaceLanes(4, devices, {{0, 1}, {1, 9}}), ElementsAre(0, 1, 1, 1));
  EXPECT_THAT(PlaceLanes(3, devices, {{0, 0}, {1, 1}}), ElementsAre(1, kNone, kNone));
  EXPECT_THAT(PlaceLanes(2, std::vector{kNone}, {}), ElementsAre(kNone, kNone));
}

// Block i has the file number i, and goes to the devices that `takers(i)` lists. Device d is on
// node d.
BlockRouter RouterOf(uint32_t blocks,
                     const std::function<std::vector<uint32_t>(uint32_t)>& takers) {
  const auto next = [=, made = 0U]() mutable -> std::optional<Block> {
    if (made == blocks) return std::nullopt;
    Block block{.file = made};
    for (const uint32_t device : takers(made++)) {
      block.puts.push_back({.device = device, .copy = {.run_bytes = 10}});
    }
    return block;
  };
  return {next, {0, 1}, std::vector<NumaNode>{0, 1}};
}

TEST(BlockRouter, LanesThatKeepPaceGetOnlyTheirOwnNodesBlocks) {
  BlockRouter router = RouterOf(1000, [](uint32_t i) { return std::vector{i / 50 % 2}; });
  for (int turn = 0; turn < 1000; ++turn) {
    EXPECT_EQ(router.Next(turn % 2).value().puts[0].device, turn % 2U);
  }
  EXPECT_FALSE(router.Next(0).has_value());
}

TEST(BlockRouter, BlocksForBothNodesGoInOrderToWhoeverAsks) {
  BlockRouter router = RouterOf(9, [](uint32_t) { return std::vector{0U, 1U}; });
  for (uint32_t i = 0; i < 9; ++i) EXPECT_EQ(router.Next(1).value().file, i);
}

TEST(BlockRouter, ALaneAloneTakesAllAndSetsFewAside) {
  uint32_t made = 0;
  BlockRouter router = RouterOf(1000, [&](uint32_t) {
    ++made;
    return std::vector{1U};
  });
  for (uint32_t i = 0; i < 1000; ++i) {
    EXPECT_EQ(router.Next(0).value().file, i);
    EXPECT_LE(made, i + 1 + BlockRouter::kMaxWaiting);
  }
  EXPECT_FALSE(router.Next(1).has_value());
}

TEST(BlockRouter, HandsOutEveryBlockOnce) {
  std::mt19937 random(1);
  BlockRouter router =
      RouterOf(5000, [&](uint32_t i) { return std::vector<uint32_t>(random() % 3, i / 700 % 2); });
  std::set<uint32_t> seen;
  const std::vector<NumaNode> askers = {0, 0, 1, std::nullopt};
  while (const std::optional<Block> block = router.Next(askers[random() % askers.size()])) {
    EXPECT_TRUE(seen.insert(block->file).second);
  }
  EXPECT_EQ(seen.size(), 5000U);
}

}  // namespace
}  // namespace weightlift
