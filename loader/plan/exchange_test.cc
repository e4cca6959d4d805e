#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/testing.h"
#include "loader/layout/apply.h"
#include "loader/layout/rules.h"
#include "loader/layout/testing.h"
#include "loader/plan/chunks.h"
#include "loader/plan/read_assignments.h"
#include "loader/plan/relays.h"

namespace weightlift {
namespace {

using ::testing::ElementsAre;

constexpr std::string_view kReplicate = R"({"rules": []})";
constexpr std::string_view kRows =
    R"({"rules": [{"match": ".*", "split": [{"dim": 0, "axes": ["tp"]}]}]})";
constexpr std::string_view kMixed =
    R"({"rules": [{"match": "up.*", "split": [{"dim": 0, "axes": ["tp"]}]},
                  {"match": "down.*", "split": [{"dim": 1, "axes": ["tp"]}]}]})";

// A plan for 1 GiB of weights, on hosts of one device.
Plan PlanOf(std::string_view layout, uint32_t tp, uint32_t dp = 1, PlanOptions options = {}) {
  std::vector<TensorSpec> tensors;
  tensors.reserve(16);
  for (int i = 0; i < 16; ++i) {
    tensors.push_back({absl::StrCat(i % 2 == 0 ? "up" : "down", i), {4096, 4096}});
  }
  auto manifest = std::make_shared<const Manifest>(ManifestOf(tensors));
  const std::string mesh = absl::StrCat("dp=", dp, ",tp=", tp);
  Sharding sharding = ApplyLayout(*manifest, ParseLayout(layout).value(), mesh, dp * tp).value();
  return Plan::Create(manifest, std::move(sharding), std::vector<HostShape>(size_t{dp} * tp),
                      std::move(options))
      .value();
}

bool Anyone(uint32_t /*host*/, uint32_t /*file*/) { return true; }

TEST(ReadAssignments, ReadEachByteOnceInEqualSharesByHostsThatWantIt) {
  for (const std::string_view layout : {kReplicate, kRows, kMixed}) {
    for (const uint32_t dp : {1, 3}) {
      SCOPED_TRACE(absl::StrCat(layout, dp));
      const Plan plan = PlanOf(layout, 4, dp);
      const ExchangePlan exchange(plan);
      const auto [read_assignments, traffic] = AssignReads(exchange, Anyone);
      std::vector<int> readers(exchange.blocks());
      std::vector<int> own_readers(exchange.blocks());
      for (const ReadAssignment& read_assignment : read_assignments) {
        const Wants own(exchange, kStorageSource, exchange.DevicesOf(read_assignment.sender));
        for (const Range& run : read_assignment.runs) {
          for (uint64_t block = run.begin; block < run.end; ++block) {
            ++(read_assignment.for_itself ? own_readers : readers)[block];
            ASSERT_FALSE(own.In(block).empty());
          }
        }
      }
      for (uint64_t block = 0; block < exchange.blocks(); ++block) {
        EXPECT_EQ(readers[block], own_readers[block] > 0 ? 0 : 1);
      }
      Traffic all;
      for (const Traffic& host : traffic) {
        EXPECT_LE(host.storage_bytes, kGiB / traffic.size() + 2 * exchange.staging().block_bytes);
        EXPECT_LE(host.received_bytes, layout == kReplicate ? kGiB : kGiB / 4);
        all = {all.storage_bytes + host.storage_bytes, all.sent_bytes + host.sent_bytes,
               all.received_bytes + host.received_bytes};
      }
      EXPECT_EQ(all.storage_bytes, kGiB);
      EXPECT_EQ(all.sent_bytes, all.received_bytes);
    }
  }
}

// The share of 1 GiB in tensors of this many KiB that travels, when their rows are split over 4
// hosts.
double ShareThatTravels(uint64_t kibibytes) {
  std::vector<TensorSpec> tensors;
  tensors.reserve(kGiB / (kibibytes * kKiB));
  for (uint64_t i = 0; i < kGiB / (kibibytes * kKiB); ++i)
    tensors.push_back({absl::StrCat(i), {kibibytes, 256}});
  auto manifest = std::make_shared<const Manifest>(ManifestOf(tensors));
  Sharding sharding = ApplyLayout(*manifest, ParseLayout(kRows).value(), "tp=4", 4).value();
  const Plan plan =
      Plan::Create(manifest, std::move(sharding), std::vector<HostShape>(4), {}).value();
  Traffic all;
  for (const Traffic& host : AssignReads(ExchangePlan(plan), Anyone).traffic) {
    all = {all.storage_bytes + host.storage_bytes, all.sent_bytes + host.sent_bytes};
  }
  EXPECT_EQ(all.storage_bytes, manifest->bytes());
  return static_cast<double>(all.sent_bytes) / static_cast<double>(all.storage_bytes);
}

TEST(ReadAssignments, LeaveLongRunsToTheHostThatWantsThem) {
  EXPECT_EQ(ShareThatTravels(3072), 0);
  EXPECT_NEAR(ShareThatTravels(256), 0.75, 0.01);
}

TEST(ReadAssignments, AreLongRuns) {
  const Plan plan = PlanOf(kReplicate, 8);
  for (const ReadAssignment& read_assignment :
       AssignReads(ExchangePlan(plan), Anyone).read_assignments) {
    EXPECT_LE(read_assignment.runs.size(), 2);
  }
}

TEST(ReadAssignments, GoOnlyToHostsThatMayRead) {
  const Plan plan = PlanOf(kRows, 4);
  const auto odd = [](uint32_t host, uint32_t /*file*/) { return host % 2 == 1; };
  const auto [read_assignments, traffic] = AssignReads(ExchangePlan(plan), odd);
  for (const ReadAssignment& read_assignment : read_assignments)
    EXPECT_EQ(read_assignment.sender % 2, 1);
  EXPECT_EQ(traffic[0].received_bytes, kGiB / 4);
  EXPECT_NEAR(traffic[1].storage_bytes, 0.5 * kGiB, 0.05 * kGiB);
  EXPECT_EQ(traffic[1].storage_bytes + traffic[3].storage_bytes, kGiB);
}

TEST(Origins, SendAsManyCopiesAsKeepThemLevelWithTheTakers) {
  const Plan plan = PlanOf(kReplicate, 8);
  const ExchangePlan exchange(plan);
  const auto copies = [&](uint32_t holders, const std::vector<uint32_t>& machines) {
    const auto may_read = [&](uint32_t host, uint32_t /*file*/) { return host < holders; };
    return PlanOrigins(exchange, AssignReads(exchange, may_read), machines).front().copies;
  };
  const std::vector<uint32_t> apart = {0, 1, 2, 3, 4, 5, 6, 7};
  EXPECT_EQ(copies(1, apart), 1);
  EXPECT_EQ(copies(2, apart), 2);
  EXPECT_GE(copies(8, apart), 7);
  EXPECT_EQ(copies(2, {0, 0, 1, 1, 2, 2, 3, 3}), 1);
}

TEST(SourceMap, LeaveToStorageOnlyWhatNoSourcePeerHolds) {
  const Plan held = PlanOf(kMixed, 4, 2);
  const Plan plan = PlanOf(kRows, 2);
  const auto sent_by = [&](std::vector<bool> serves) {
    return SourceMap(plan, Resident{held.sharding(), held.hosts(), std::move(serves)});
  };
  const SourceMap all = sent_by(std::vector(8, true));
  EXPECT_EQ(all.BytesOf(kStorageSource), 0);
  ASSERT_EQ(all.size(), 5);
  EXPECT_THAT(all.HoldersOf(2), ElementsAre(1, 5));
  EXPECT_EQ(all.BytesOf(2), kGiB / 4);
  EXPECT_EQ(sent_by({false, true, true, true, true, true, true, true}).BytesOf(kStorageSource), 0);
  EXPECT_EQ(sent_by({false, true, true, true, false, true, true, true}).BytesOf(kStorageSource),
            kGiB / 4);
}

TEST(ExchangePlan, StagingHasEveryKindOfSlotWithinAnyBudget) {
  for (uint64_t budget = kPageBytes; budget < 4 * kGiB; budget += budget / 3) {
    const Plan plan = PlanOf(kReplicate, 2, 1, {.staging_bytes = budget});
    const ExchangeStaging staging = ExchangePlan(plan).staging();
    EXPECT_LE(staging.bytes(), budget);
    EXPECT_GE(std::min({staging.read_slots, staging.pack_slots, staging.inbound_slots}), 1);
  }
}

TEST(Chunks, AreSharedByReplicasAndNeedNoPackingWhereContiguous) {
  const Plan plan = PlanOf(kMixed, 2, 2);
  const ExchangePlan exchange(plan);
  const Wants wants(exchange, kStorageSource, exchange.AllDevices());
  const uint64_t block_bytes = exchange.staging().block_bytes;

  const std::vector<BlockCopy> rows = wants.In(1);
  const std::vector<OutgoingChunk> whole = SplitIntoChunks(rows);
  ASSERT_EQ(whole.size(), 1);
  EXPECT_THAT(whole[0].hosts, ElementsAre(0, 2));
  EXPECT_TRUE(whole[0].chunk.is_contiguous());

  const std::vector<BlockCopy> columns = wants.In(64 * kMiB / block_bytes + 1);
  const std::vector<OutgoingChunk> halves = SplitIntoChunks(columns);
  ASSERT_EQ(halves.size(), 2);
  for (const auto& [chunk, hosts] : halves) {
    EXPECT_EQ(hosts.size(), 2);
    EXPECT_EQ(chunk.bytes(), block_bytes / 2);
    EXPECT_FALSE(chunk.is_contiguous());
  }
}

}  // namespace
}  // namespace weightlift
