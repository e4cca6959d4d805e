#include "job/update/relay_table.h"

#include <map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/testing.h"

namespace weightlift {
namespace {

constexpr uint64_t kSliceBytes = 2000;

// A rank on a link of so many bytes a tick, in and out.
struct SimulatedRank {
  uint64_t in = 10;
  uint64_t out = 10;
  int dies_at = -1;
  uint64_t done = 0;
  int ticks = 0;  // Until its last byte. 200 at the least.
  std::string source;

  bool IsDead(int tick) const { return dies_at >= 0 && tick >= dies_at; }
};

// Senders share their links fairly, a byte at a time. Returns the publisher's bytes.
uint64_t MoveBytes(std::vector<SimulatedRank>& ranks, int tick) {
  const std::vector<SimulatedRank> before = ranks;
  const SimulatedRank publisher = {.out = 20, .done = kSliceBytes};
  std::map<std::string, uint64_t> sent;
  for (uint64_t turn = 0; turn < 10; ++turn) {
    for (SimulatedRank& rank : ranks) {
      const SimulatedRank& source =
          rank.source.empty() ? publisher : before[std::stoi(rank.source)];
      if (rank.IsDead(tick) || turn >= rank.in || sent[rank.source] == source.out ||
          rank.done >= source.done)
        continue;
      ++rank.done;
      ++sent[rank.source];
      rank.ticks = tick + 1;
    }
  }
  return sent[""];
}

// At ten ticks a second. Returns the publisher's bytes.
uint64_t Simulate(RelayTable& table, uint64_t version, std::vector<SimulatedRank>& ranks) {
  uint64_t published = 0;
  for (int tick = 0; tick < 500; ++tick) {
    for (size_t i = 0; i < ranks.size(); ++i) {
      SimulatedRank& rank = ranks[i];
      if (rank.IsDead(tick)) continue;
      RelayTable::Progress progress;
      progress.set_member(absl::StrCat(i));
      progress.set_version(version);
      progress.set_total_bytes(kSliceBytes);
      progress.set_done_bytes(rank.done);
      progress.set_received_bytes(rank.done);
      if (!rank.source.empty() && ranks[std::stoi(rank.source)].IsDead(tick))
        progress.set_failed(rank.source);
      rank.source = table.SourceFor(progress, absl::UnixEpoch() + absl::Milliseconds(100) * tick);
    }
    published += MoveBytes(ranks, tick);
  }
  return published;
}

TEST(RelayTableTest, ManyRanksTakeAboutOneCopyFromThePublisher) {
  RelayTable table;
  std::vector<SimulatedRank> ranks(16);
  EXPECT_LT(Simulate(table, 1, ranks), 1.15 * kSliceBytes);
  for (const SimulatedRank& rank : ranks) EXPECT_LT(rank.ticks, 220);
}

TEST(RelayTableTest, ASlowOrDeadRankInAnyPlaceHoldsUpNoOther) {
  for (const SimulatedRank& faulty :
       {SimulatedRank{.in = 1, .out = 1}, {.in = 1}, {.out = 2}, {.dies_at = 50}}) {
    for (size_t place = 0; place < 5; ++place) {
      RelayTable table;
      std::vector<SimulatedRank> ranks(5);
      ranks[place] = faulty;
      Simulate(table, 1, ranks);
      for (size_t i = 0; i < ranks.size(); ++i) {
        if (i == place) continue;
        EXPECT_LT(ranks[i].ticks, 260)
            << i << " with " << faulty.in << "/" << faulty.out << " at " << place;
      }
    }
  }
}

TEST(RelayTableTest, ARankThatWasSlowDoesNotRelayTheNextVersion) {
  RelayTable table;
  const std::vector<SimulatedRank> start = {{.in = 1, .out = 1}, {}, {}};
  std::vector<SimulatedRank> ranks = start;
  Simulate(table, 1, ranks);
  EXPECT_GT(ranks[1].ticks, 203);
  ranks = start;
  Simulate(table, 2, ranks);
  EXPECT_LE(ranks[1].ticks, 201);
}

}  // namespace
}  // namespace weightlift
