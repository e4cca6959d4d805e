#include "loader/plan/strategy.h"

#include "base/testing.h"
#include "loader/layout/testing.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

using ::absl::StatusCode;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr uint64_t kBytes = 64 * kMiB;

class StrategyTest : public testing::Test {
 protected:
  Plan MakeIt() const {
    return MakePlan(std::make_shared<const Manifest>(ManifestOf({{"w", {kBytes}, DType::kU8}})),
                    spec_, std::vector<HostShape>(hosts_.size()))
        .value();
  }
  absl::StatusOr<StrategyChoice> Choose(std::string_view asked = "",
                                        uint64_t peer_bytes = 0) const {
    const Plan plan = MakeIt();
    return ChooseStrategy(plan, MeasurePlan(plan, {}).value(), asked, hosts_, peer_bytes);
  }

  v1::LoadSpec spec_ = [] {
    v1::LoadSpec spec;
    spec.set_checkpoint("model");
    return spec;
  }();
  std::vector<HostSituation> hosts_ = std::vector(4, HostSituation{.label = "w", .shared = true});
};

MATCHER_P2(Chose, exchange, reason, "") {
  if (arg.ok()) *result_listener << arg->reason;
  return arg.ok() && arg->exchange == exchange && arg->reason.find(reason) != std::string::npos;
}

TEST_F(StrategyTest, ExchangesOverlappingReadsOfSharedStorage) {
  EXPECT_THAT(Choose(), Chose(true, "256 MiB, 4.00 times"));
  EXPECT_THAT(Choose("local", /*peer_bytes=*/1), Chose(false, "asked"));
}

TEST_F(StrategyTest, StaysLocalWhereStorageServesEachByteOnce) {
  for (HostSituation& host : hosts_) host.cached = 0.75;
  EXPECT_THAT(Choose(), Chose(false, "cached"));
  hosts_[0].cached = 0.7;
  EXPECT_THAT(Choose(), Chose(true, "1.05 times"));
  for (HostSituation& host : hosts_) host = {};
  EXPECT_THAT(Choose(), Chose(false, "local disks"));
  EXPECT_THAT(Choose("exchange"), Chose(true, "asked"));
}

TEST_F(StrategyTest, DisjointShardsStayLocalUnlessSomethingIsResidentOrMissing) {
  spec_.set_preset("fsdp");
  EXPECT_THAT(Choose(), Chose(false, "disjoint"));
  EXPECT_THAT(Choose("", kMiB), Chose(true, "already hold 1.00 MiB"));
  hosts_[2] = {.label = "worker w2", .missing_files = 1};
  ASSERT_THAT(Choose(), Chose(true, "missing on 1 of 4 hosts"));
  EXPECT_THAT(Choose()->warnings, ElementsAre(HasSubstr("worker w2 lacks 1 file")));
}

TEST_F(StrategyTest, OneHostExchangesOnlyWithSourcePeers) {
  hosts_.resize(1);
  EXPECT_THAT(Choose("exchange"), Chose(false, "one host"));
  EXPECT_THAT(Choose("", kBytes), Chose(true, "already hold"));
}

TEST_F(StrategyTest, AHostThatCannotBeReachedLeavesLocalIfThatWillDo) {
  hosts_[1] = {.label = "worker w1", .shared = true, .reachable = false};
  ASSERT_THAT(Choose(), Chose(false, "no way to reach worker w1"));
  EXPECT_TRUE(Choose()->awaits_peers);
  EXPECT_THAT(Choose("exchange"), IsError(StatusCode::kFailedPrecondition, "worker w1"));
  hosts_[1].missing_files = 1;
  EXPECT_THAT(Choose(), IsError(StatusCode::kFailedPrecondition, "worker w1 lacks"));
}

TEST_F(StrategyTest, NeighboursShareTheCacheOnlyIfTheyReadTheSameBytes) {
  hosts_ = {{.machine = "a"}, {.machine = "a"}, {.machine = "b"}, {.machine = "c"}};
  EXPECT_THAT(Choose()->through_cache, ElementsAre(true, true, false, false));
  spec_.set_preset("fsdp");
  EXPECT_THAT(Choose()->through_cache, Each(false));
  spec_.set_mesh("dp=2,fsdp=2");
  EXPECT_THAT(Choose().value().through_cache, Each(false));
  spec_.set_mesh("fsdp=2,dp=2");
  EXPECT_THAT(Choose().value().through_cache, ElementsAre(true, true, false, false));
}

TEST_F(StrategyTest, ADryRunReportsTheTrafficOfAnExchange) {
  const Plan plan = MakeIt();
  v1::Report report = MeasurePlan(plan, {}).value();
  WL_ASSERT_OK(ImagineStrategy(plan, "auto", /*shared=*/true, /*cached=*/0, report));
  EXPECT_EQ(report.strategy(), "exchange");
  uint64_t read = 0;
  for (const v1::HostReport& host : report.hosts()) {
    read += host.storage_bytes();
    EXPECT_EQ(host.storage_bytes() + host.received_bytes(), kBytes);
  }
  EXPECT_EQ(read, kBytes);
}

}  // namespace
}  // namespace weightlift
