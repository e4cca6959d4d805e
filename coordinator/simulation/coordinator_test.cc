#include "coordinator/coordinator.h"

#include "absl/strings/match.h"
#include "base/testing.h"
#include "coordinator/listing.h"
#include "coordinator/load/model_view.h"
#include "coordinator/simulation/chaos.h"
#include "coordinator/simulation/fixture.h"

namespace weightlift {
namespace {

using ::absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

TEST(Simulation, KeepsEveryRuleOnAThousandSeeds) {
  std::map<std::string, int> counts;
  constexpr uint64_t kSeeds = kSanitized ? 20 : 1000;
  for (uint64_t seed = 0; seed < kSeeds; ++seed) WL_EXPECT_OK(RunChaos(seed, counts));
  if (kSanitized) return;  // Too few for every event.
  for (const char* event : {"lost",
                            "duplicated",
                            "coordinator restarted",
                            "worker restarted",
                            "read failed",
                            "attached",
                            "cancelled",
                            "unloaded",
                            "conflict",
                            "did not fit",
                            "ready",
                            "commit finished after a restart",
                            "hashed",
                            "block lost",
                            "block sent by a source peer",
                            "repair",
                            "peer transfer failed",
                            "storage stood in",
                            "relayed",
                            "slow relay",
                            "read locally",
                            "committed an exchange",
                            "committed with a replacement",
                            "committed with blocks reassigned"}) {
    EXPECT_GE(counts[event], 50) << event;
  }
}

TEST(Simulation, NoticesWhenARuleIsBroken) {
  if (kSanitized) GTEST_SKIP() << "too slow without the optimiser";
  using internal::Command;
  const std::map<std::string, std::function<void(Command&)>> sabotages = {
      {"a peer transfer was left",
       [](Command& command) {
         if (command.for_peer_transfer() && command.has_drop()) command.clear_action();
       }},
      {"a host committed before all had staged",
       [](Command& command) {
         if (command.has_peers() && command.peers().version() > 1) command.mutable_commit();
       }},
      {"a host read a file that it may not",
       [](Command& command) {
         if (command.has_stage()) command.mutable_stage()->set_exchange(false);
       }},
      {"a worker was to send what it does not hold",
       [](Command& command) {
         if (!command.for_peer_transfer() || command.orders().tasks().empty()) return;
         internal::Blocks& blocks = *command.mutable_orders()->mutable_tasks(0)->mutable_blocks();
         blocks.set_source_id(1);
       }},
      {"a host kept a part",
       [](Command& command) {
         if (!command.for_peer_transfer() && command.has_drop()) command.clear_action();
       }},
  };
  for (const auto& [rule, sabotage] : sabotages) {
    std::map<std::string, int> counts;
    bool noticed = false;
    for (uint64_t seed = 0; seed < 1000 && !noticed; ++seed) {
      noticed = absl::StrContains(RunChaos(seed, counts, sabotage).message(), rule);
    }
    EXPECT_TRUE(noticed) << rule;
  }
}

class CoordinatorTest : public ClusterFixture {
 protected:
  CoordinatorTest() : ClusterFixture(/*workers=*/11, /*capacity=*/10 * kMiB) {}
};

TEST_F(CoordinatorTest, OrdersIdsAsNumbers) {
  v1::LoadRequest request = ModelRequest("m", 2, {});
  request.set_hosts(3);
  const Ticket ticket = Submit(request);
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_THAT(ticket->load.record().workers(), ElementsAre("w0", "w1", "w2"));
}

TEST_F(CoordinatorTest, WaitsForTheHostIndexesThatAreMissing) {
  cluster_.hosts()[7].worker.machine.host_index = 0;
  cluster_.hosts()[2].worker.machine.host_index = 2;
  cluster_.Run(absl::Seconds(1));
  v1::LoadRequest request = ModelRequest("m", 2, {});
  request.set_hosts(3);
  const Ticket ticket = Submit(request);
  cluster_.Run(absl::Minutes(1));
  EXPECT_EQ(View(ticket).detail(), "waiting for host 1");
  cluster_.hosts()[5].worker.machine.host_index = 1;
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_THAT(ticket->load.record().workers(), ElementsAre("w7", "w5", "w2"));
}

TEST_F(CoordinatorTest, NamesAStalledHostAndFreesTheOthers) {
  cluster_.on_command = [&](const ModelWorker& worker, const internal::Command& command) {
    if (worker.id() == "w1" && command.has_stage()) cluster_.hosts()[1].stuck = true;
    return true;
  };
  EXPECT_THAT(Finish(Submit(ModelRequest("m", 2, {"w0", "w1"}))),
              IsError(StatusCode::kDeadlineExceeded, "worker w1: it has stalled"));
  EXPECT_EQ(UsedMiB(0), 0U);
}

TEST_F(CoordinatorTest, AdmitsOnlyOneOfTwoThatDoNotFitTogether) {
  const Ticket first = Submit(ModelRequest("first", 6, {"w0", "w1"}));
  const Ticket second = Submit(ModelRequest("second", 6, {"w0", "w2"}));
  WL_EXPECT_OK(Finish(first));
  EXPECT_THAT(Finish(second), IsError(StatusCode::kResourceExhausted, "shortfall of 2.00 MiB"));
  EXPECT_EQ(UsedMiB(2), 0U);
}

TEST_F(CoordinatorTest, ReplacesOnlyWhatIsNotAttached) {
  v1::LoadRequest request = ModelRequest("m", 8, {"w0"});
  WL_ASSERT_OK(Finish(Submit(request)));
  EXPECT_THAT(Finish(Submit(request)), IsError(StatusCode::kResourceExhausted, "worker w0"));
  request.set_replace(true);
  ASSERT_TRUE(cluster_.hosts()[0].worker.Attach());
  EXPECT_THAT(Finish(Submit(request)), IsError(StatusCode::kFailedPrecondition, "attached"));
  EXPECT_EQ(Get("m").version(), 1U);
  cluster_.hosts()[0].worker.DetachAll();
  cluster_.Run(absl::Seconds(1));
  WL_EXPECT_OK(Finish(Submit(request)));
  EXPECT_EQ(UsedMiB(0), 8U);
}

TEST_F(CoordinatorTest, FinishesACommitThatOneHostHasSeen) {
  v1::LoadRequest request = ModelRequest("m", 2, {"w0", "w1"});
  request.set_request_id("once");
  int withheld = 0;
  cluster_.on_command = [&](const ModelWorker& worker, const internal::Command& command) {
    return worker.id() == "w0" || !command.has_commit() || ++withheld == 0;
  };
  Submit(request);
  while (withheld < 2) cluster_.Tick();
  cluster_.on_command = nullptr;
  RestartCoordinator();

  const Ticket repeat = Submit(request);
  cluster_.Run(absl::Seconds(5));
  ASSERT_NE(repeat->same_as, nullptr);
  WL_EXPECT_OK(ResultOf(View(repeat->same_as)));
  EXPECT_EQ(Get("m").version(), 1U);
}

TEST_F(CoordinatorTest, DropsWhatNoHostHadCommittedAndKeepsTheOldVersion) {
  const v1::LoadRequest request = ModelRequest("m", 2, {"w0", "w1"});
  WL_ASSERT_OK(Finish(Submit(request)));
  bool withheld = false;
  cluster_.on_command = [&](const ModelWorker& /*worker*/, const internal::Command& command) {
    withheld = withheld || command.has_commit();
    return !command.has_commit();
  };
  Submit(request);
  while (!withheld) cluster_.Tick();
  cluster_.on_command = nullptr;
  RestartCoordinator();
  cluster_.Run(absl::Seconds(5));
  EXPECT_EQ(Get("m").state(), v1::Model::READY);
  EXPECT_EQ(Get("m").version(), 1U);
  EXPECT_EQ(UsedMiB(1), 2U);
}

TEST_F(CoordinatorTest, ARestartedWorkerLeavesItsModelsIncomplete) {
  const v1::LoadRequest request = ModelRequest("m", 2, {"w0", "w1"});
  WL_ASSERT_OK(Finish(Submit(request)));
  cluster_.RestartWorker(1);
  cluster_.Connect(1);
  EXPECT_EQ(Get("m").state(), v1::Model::INCOMPLETE);
  EXPECT_THAT(Get("m").detail(), HasSubstr("w1 has lost its shards"));
  WL_EXPECT_OK(Finish(Submit(request)));
  EXPECT_EQ(UsedMiB(0), 2U);
}

TEST_F(CoordinatorTest, ACommitThatLosesAHostLeavesTheOldVersion) {
  WL_ASSERT_OK(Finish(Submit(ModelRequest("m", 2, {"w0", "w1"}))));
  cluster_.on_command = [&](const ModelWorker& worker, const internal::Command& command) {
    if (worker.id() == "w2" && command.has_commit()) cluster_.Disconnect(2);
    return cluster_.hosts()[2].connected || worker.id() != "w2";
  };
  EXPECT_THAT(Finish(Submit(ModelRequest("m", 4, {"w0", "w2"}))),
              IsError(StatusCode::kAborted, "the commit failed: worker w2"));
  EXPECT_EQ(Get("m").version(), 1U);
  EXPECT_EQ(UsedMiB(0), 2U);
}

TEST_F(CoordinatorTest, AnIdFromBeforeARestartVouchesOnlyForTheSameLoad) {
  v1::LoadRequest request = ModelRequest("m", 2, {"w0"});
  request.set_request_id("once");
  WL_ASSERT_OK(Finish(Submit(request)));
  RestartCoordinator();
  request.mutable_spec()->set_checkpoint("4");
  const Ticket other = Submit(request);
  EXPECT_THAT(Finish(other), IsError(StatusCode::kAlreadyExists, "different load"));
  EXPECT_EQ(other->same_as, nullptr);
}

TEST_F(CoordinatorTest, TheLatestRequestMayBeOneThatNeverGotItsHosts) {
  WL_ASSERT_OK(Finish(Submit(ModelRequest("m", 2, {"w0"}))));
  v1::LoadRequest request = ModelRequest("m", 2, {"absent"});
  request.set_wait_seconds(1);
  const Ticket failed = Submit(request);
  EXPECT_THAT(Finish(failed), IsError(StatusCode::kDeadlineExceeded, "worker absent"));
  v1::ModelRequest latest;
  latest.set_name("m");
  EXPECT_EQ(FindModel(cluster_.coordinator(), latest, Prefer::kLatest).value(), failed);
  EXPECT_EQ(Get("m").state(), v1::Model::READY);
}

TEST_F(CoordinatorTest, AnUnloadOutlastsManyLoadsWhileItsHostIsAway) {
  if (kSanitized) GTEST_SKIP() << "too slow without the optimiser";
  WL_ASSERT_OK(Finish(Submit(ModelRequest("m", 2, {"w0"}))));
  cluster_.Disconnect(0);
  WL_ASSERT_OK(cluster_.coordinator().Unload("m", cluster_.now()));
  for (int i = 0; i < 70; ++i) WL_ASSERT_OK(Finish(Submit(ModelRequest("other", 2, {"w1"}))));
  cluster_.Connect(0);
  cluster_.Run(absl::Seconds(5));
  EXPECT_EQ(UsedMiB(0), 0U);
}

TEST_F(CoordinatorTest, AnAbandonedPlanStopsWaiting) {
  v1::PlanRequest plan;
  plan.mutable_spec()->set_checkpoint("2");
  plan.add_workers("absent");
  const Ticket ticket = cluster_.coordinator().SubmitPlan(plan, cluster_.now()).value();
  cluster_.coordinator().AbandonPlan(ticket, cluster_.now());
  EXPECT_FALSE(ticket->running());
}

}  // namespace
}  // namespace weightlift
