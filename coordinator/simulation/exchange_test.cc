#include "coordinator/simulation/fixture.h"

namespace weightlift {
namespace {

using ::absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

using ExchangeTest = SharedStorageFixture;

TEST_F(ExchangeTest, ReadsEachBlockOnce) {
  const Ticket ticket = Begin(OnFour());
  EXPECT_EQ(View(ticket).total_bytes(), 4 * kMebibytes * kMiB);
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_EQ(ticket->load.report().strategy(), "exchange");
  EXPECT_EQ(Counted("block read"), kBlocks);
  EXPECT_EQ(Counted("repair") + Counted("hashed"), 0);
  uint64_t reported = 0;
  for (int host = 0; host < 4; ++host) reported += BlocksRead(ticket, host);
  EXPECT_EQ(reported, uint64_t{kBlocks});
}

// Model workers keep no timeline.
TEST_F(ExchangeTest, HostsThatGiveNoTraceAreAskedAgainAndThenNamed) {
  int asked = 0;
  cluster_.on_command = [&](const ModelWorker& worker, const internal::Command& command) {
    if (command.has_trace() && worker.id() == "w2") ++asked;
    return true;
  };
  v1::LoadRequest request = OnFour();
  request.mutable_spec()->set_trace(true);
  const Ticket ticket = Submit(request);
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_GT(asked, 1);
  EXPECT_THAT(ticket->load.report().warnings(), ElementsAre(HasSubstr("the trace lacks host 0")));
  EXPECT_EQ(ticket->load.timelines().size(), 1);
}

TEST_F(ExchangeTest, OneHostTakesFourCommands) {
  using internal::Command;
  std::vector<Command::ActionCase> actions;
  cluster_.on_command = [&](const ModelWorker& /*worker*/, const Command& command) {
    actions.push_back(command.action_case());
    return true;
  };
  WL_ASSERT_OK(Finish(Submit(ModelRequest("m", 2, {"w0"}))));
  EXPECT_THAT(actions,
              ElementsAre(Command::kScan, Command::kPrepare, Command::kStage, Command::kCommit));
}

TEST_F(ExchangeTest, ADryRunPlansTheSameStrategy) {
  v1::PlanRequest plan;
  *plan.mutable_spec() = OnFour().spec();
  plan.set_hosts(4);
  const Ticket ticket = cluster_.coordinator().SubmitPlan(plan, cluster_.now()).value();
  cluster_.Run(absl::Seconds(2));
  EXPECT_EQ(ticket->load.report().strategy(), "exchange");
}

TEST_F(ExchangeTest, StealsFromASlowReader) {
  Machine(2).pace.blocks = 0.2;
  const Ticket ticket = Submit(OnFour());
  WL_ASSERT_OK(Finish(ticket));
  // By itself it would take 16 seconds.
  EXPECT_LT(ticket->load.report().seconds(), 7);
  EXPECT_LT(BlocksRead(ticket, 2), 12U);
  EXPECT_LE(Counted("block read"), kBlocks + 2);
}

TEST_F(ExchangeTest, TakesOverFromAHungReader) {
  const Ticket ticket = Begin(OnFour());
  Machine(1).pace.hung = true;
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_GT(ticket->load.report().reassigned_blocks(), 10U);
  EXPECT_LE(Counted("block read"), kBlocks + 4);
}

TEST_F(ExchangeTest, NamesAReaderWhenAllHang) {
  const Ticket ticket = Begin(OnFour());
  for (int host = 0; host < 4; ++host) Machine(host).pace.hung = true;
  EXPECT_THAT(Finish(ticket), IsError(StatusCode::kDeadlineExceeded, "it has stalled"));
}

TEST_F(ExchangeTest, GoesOnWithoutAPausedHostWhichThenReadsWhatItMissed) {
  const Ticket ticket = Begin(OnFour());
  Host(3).paused = true;
  RunUntil([&] { return ticket->load.ranks()[0].staged.has_value(); });
  EXPECT_LE(Counted("block read"), kBlocks + 4);
  Host(3).paused = false;
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_GT(BlocksRead(ticket, 3), uint64_t{kBlocks} / 2);
}

TEST_F(ExchangeTest, BlamesAHostThatStaysSilent) {
  const Ticket ticket = Begin(OnFour());
  Host(3).paused = true;
  EXPECT_THAT(Finish(ticket), IsError(StatusCode::kDeadlineExceeded, "worker w3: it has stalled"));
}

TEST_F(ExchangeTest, BlamesTheHostThatOthersWaitFor) {
  cluster_.on_command = [&](const ModelWorker& worker, const internal::Command& command) {
    if (worker.id() == "w2" && command.has_stage()) Host(2).stuck = true;
    return true;
  };
  EXPECT_THAT(Finish(Submit(OnFour())),
              IsError(StatusCode::kDeadlineExceeded, "worker w2: it has stalled"));
}

TEST_F(ExchangeTest, RepairsLostBlocks) {
  cluster_.network_faults.block_loss = 0.2;
  Machine(1).files[0].present = false;
  WL_ASSERT_OK(Finish(Submit(OnFour())));
  EXPECT_GT(Counted("block lost"), 0);
  EXPECT_GT(Counted("repair"), 0);
}

TEST_F(ExchangeTest, NamesAHostThatHasNeitherFilesNorPeers) {
  Machine(1).files[0].present = false;
  Host(1).cut_off = true;
  v1::LoadRequest request = OnFour();
  request.mutable_spec()->set_checkpoint("2");
  EXPECT_THAT(Finish(Submit(request)),
              IsError(StatusCode::kUnavailable, "worker w1: its peers cannot reach it"));
}

TEST_F(ExchangeTest, AHostWithTheFilesReadsForTheRest) {
  for (const int host : {0, 1, 3}) Machine(host).files.fill({.present = false});
  const Ticket ticket = Submit(OnFour());
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_EQ(BlocksRead(ticket, 2), uint64_t{kBlocks});
  EXPECT_THAT(ticket->load.report().warnings(), ElementsAre(HasSubstr("worker w3 lacks 2 files")));

  v1::LoadRequest local = OnFour("local");
  local.mutable_spec()->set_strategy("local");
  EXPECT_THAT(Finish(Submit(local)), IsError(StatusCode::kNotFound, "worker w0: "));
  EXPECT_THAT(Finish(Submit(ModelRequest("none", 2, {"w1", "w3"}))),
              IsError(StatusCode::kNotFound, "worker w1: "));
}

TEST_F(ExchangeTest, HashesOnlyOnTheScannerAndOnHostsWithCopies) {
  GiveOwnCopy(3);
  WL_ASSERT_OK(Finish(Submit(OnFour())));
  EXPECT_EQ(Counted("hashed"), 4);  // Two files, there and on the scanner.
}

TEST_F(ExchangeTest, RefusesAnotherFineTuneBeforeTakingMemory) {
  GiveOwnCopy(3, /*content=*/1);
  cluster_.on_command = [](const ModelWorker& /*worker*/, const internal::Command& command) {
    EXPECT_FALSE(command.has_stage());
    return true;
  };
  for (const char* strategy : {"local", "exchange"}) {
    v1::LoadRequest request = OnFour();
    request.mutable_spec()->set_strategy(strategy);
    const absl::Status result = Finish(Submit(request));
    EXPECT_THAT(result, IsError(StatusCode::kFailedPrecondition, "worker w3: part"));
    EXPECT_THAT(result.message(), HasSubstr("as another fine-tune would"));
  }
}

TEST_F(ExchangeTest, RefusesCopiesWhoseOnlyReferenceIsLost) {
  for (const int host : {1, 2, 3}) GiveOwnCopy(host);
  cluster_.on_command = [](const ModelWorker& worker, const internal::Command& command) {
    return worker.id() != "w0" || !command.has_hash();
  };
  const Ticket ticket = Submit(OnFour());
  RunUntil([&] { return Counted("hashed") == 6; });
  Machine(0).files.fill({.present = false});
  cluster_.RestartWorker(0);
  cluster_.Connect(0);
  EXPECT_THAT(Finish(ticket), IsError(StatusCode::kFailedPrecondition, "no longer be compared"));
}

TEST_F(ExchangeTest, WaitsBrieflyForAPeerAddress) {
  Machine(1).has_peer_address = false;
  const Ticket without = Submit(OnFour("without"));
  WL_ASSERT_OK(Finish(without));
  EXPECT_EQ(without->load.report().strategy(), "local");

  const Ticket late = Submit(OnFour("late"));
  RunUntil([&] { return late->load.phase() == Load::Phase::kPrepared; });
  Machine(1).has_peer_address = true;
  WL_ASSERT_OK(Finish(late));
  EXPECT_EQ(late->load.report().strategy(), "exchange");
}

TEST_F(ExchangeTest, AdmitsTheStagingOfTheStrategyChosen) {
  v1::LoadRequest request = ModelRequest("m", 2, {"w0", "w1"});
  request.mutable_spec()->set_strategy("local");
  const Ticket local = Submit(request);
  WL_ASSERT_OK(Finish(local));
  Machine(1).staging_capacity = local->load.report().hosts(1).staging_bytes();
  request.mutable_spec()->set_strategy("exchange");
  const Ticket exchange = Submit(request);
  EXPECT_THAT(Finish(exchange), IsError(StatusCode::kResourceExhausted, "worker w1"));
  EXPECT_EQ(exchange->load.report().strategy(), "exchange");
}

TEST_F(ExchangeTest, HostsReadForThemselvesWhereTheLinksAreSlower) {
  for (int host = 0; host < 4; ++host) Machine(host).pace = {.blocks = 4, .messages = 0.5};
  const Ticket ticket = Submit(OnFour());
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_EQ(ticket->load.report().strategy(), "local");
  EXPECT_THAT(ticket->load.report().strategy_reason(),
              HasSubstr("Storage gave 41.9 MB/s and a host's links at most"));
  EXPECT_LT(ticket->load.report().seconds(), 6);  // The links would take 20 seconds.

  v1::LoadRequest spared = OnFour("spared");
  spared.mutable_spec()->set_checkpoint("8");
  spared.mutable_spec()->set_strategy("exchange");
  cluster_.world.counts.clear();
  WL_ASSERT_OK(Finish(Submit(spared)));
  EXPECT_EQ(Counted("read locally"), 0);
}

TEST_F(ExchangeTest, SlowLinksStayInUseWhereStorageIsSlowerStill) {
  for (int host = 0; host < 4; ++host) Machine(host).pace = {.blocks = 0.5, .messages = 1};
  const Ticket ticket = Submit(OnFour());
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_THAT(ticket->load.report().strategy_reason(), HasSubstr("the exchange stayed"));
  EXPECT_EQ(Counted("block read"), kBlocks);
}

TEST_F(ExchangeTest, FollowsLinksAndThenStorageThatSlowDownInMidLoad) {
  const Ticket ticket = Begin(OnFour());
  for (int host = 0; host < 4; ++host) Machine(host).pace.messages = 0.6;
  RunUntil([&] { return Counted("read locally") == 4; });
  for (int host = 0; host < 4; ++host) Machine(host).pace = {.blocks = 0.25};
  RunUntil([&] { return !ticket->running(); });
  WL_ASSERT_OK(ResultOf(View(ticket)));
  EXPECT_EQ(ticket->load.report().strategy(), "exchange");
  EXPECT_THAT(ticket->load.report().strategy_reason(), HasSubstr("they went back to the exchange"));
  EXPECT_LT(Counted("block read"), 2 * kBlocks);
}

// Loads onto six hosts, of which only the first has the files.
class RelayTest : public SharedStorageFixture {
 protected:
  RelayTest() {
    for (int host = 0; host < 6; ++host) Machine(host).pace = {.blocks = 4, .messages = 4};
    for (int host = 1; host < 6; ++host) Machine(host).files.fill({.present = false});
  }

  static v1::LoadRequest OnSix() {
    return ModelRequest("m", kMebibytes, {"w0", "w1", "w2", "w3", "w4", "w5"});
  }
};

TEST_F(RelayTest, NoHostSendsMoreThanOneCopy) {
  const Ticket ticket = Submit(OnSix());
  WL_ASSERT_OK(Finish(ticket));
  uint64_t sent = 0;
  for (const v1::HostReport& host : ticket->load.report().hosts()) {
    EXPECT_LE(host.sent_bytes(), kBlocks);
    sent += host.sent_bytes();
  }
  EXPECT_EQ(sent, 5 * kBlocks);
  EXPECT_EQ(Counted("repair"), 0);
}

TEST_F(RelayTest, RoutesRoundASlowRelay) {
  Machine(3).pace.messages = 0.1;
  const Ticket ticket = Submit(OnSix());
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_LT(ticket->load.report().seconds(), 10);  // Its share would take it 100 seconds.
  for (int host = 0; host < 6; ++host) {
    EXPECT_EQ(ticket->load.report().hosts(host).fallbacks_size(), host == 3 ? 1 : 0);
  }
}

TEST_F(RelayTest, RoutesRoundARelayThatDies) {
  const Ticket ticket = Begin(OnSix());
  cluster_.RestartWorker(2);
  RunUntil([&] { return ticket->load.ranks()[5].staged.has_value(); });
  cluster_.Connect(2);
  WL_ASSERT_OK(Finish(ticket));
}

TEST_F(RelayTest, BlamesNoRelayForATakerThatPauses) {
  const Ticket ticket = Begin(OnSix());
  Host(4).paused = true;
  cluster_.Run(absl::Seconds(2.5));
  Host(4).paused = false;
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_EQ(Counted("slow relay") + Counted("repair"), 0);
}

// A cluster of 1,024 workers.
class LargeExchangeTest : public ClusterFixture {
 protected:
  static constexpr int kHosts = 1024;

  LargeExchangeTest() : ClusterFixture(kHosts, /*capacity=*/kGiB) {}
};

TEST_F(LargeExchangeTest, OutlastsHungAndRestartedHosts) {
  if (kSanitized) GTEST_SKIP() << "too slow without the optimiser";
  cluster_.diligence = 1;
  for (int host = 0; host < kHosts; ++host) Machine(host).pace.hung = host % 4 == 0;
  v1::LoadRequest request = ModelRequest("m", 16, {});
  request.set_hosts(kHosts);
  request.mutable_spec()->set_strategy("exchange");
  const Ticket ticket = Submit(request);
  RunUntil([&] { return Counted("block read") > 0; });
  for (int host = 1; host < kHosts; host += 64) {
    cluster_.RestartWorker(host);
    cluster_.Connect(host);
  }
  RunUntil([&] { return !ticket->running(); });
  WL_EXPECT_OK(ResultOf(View(ticket)));
  EXPECT_GT(ticket->load.report().reassigned_blocks(), 0U);
  EXPECT_EQ(ticket->load.ranks()[65].predecessors, 1);
}

// Loads of a checkpoint that w4 and w5 already hold.
class SourcePeerTest : public SharedStorageFixture {
 protected:
  void LoadResident(const std::string& preset) {
    v1::LoadRequest request = ModelRequest("resident", kMebibytes, {"w4", "w5"});
    request.mutable_spec()->set_preset(preset);
    WL_ASSERT_OK(Finish(Submit(request)));
  }
  int FromStorage() { return Counted("block read") + Counted("storage stood in"); }
};

TEST_F(SourcePeerTest, ANewReplicaReadsAndHashesNothing) {
  LoadResident("fsdp");
  RestartCoordinator();
  cluster_.Run(absl::Seconds(2));
  GiveOwnCopy(2);
  const Ticket ticket = Begin(OnFour());
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_EQ(FromStorage() + Counted("hashed"), 0);
  EXPECT_EQ(BlocksRead(ticket, 0), 0U);
  ASSERT_EQ(ticket->load.report().lenders_size(), 2);
  EXPECT_EQ(ticket->load.report().lenders(1).worker_id(), "w5");
}

TEST_F(SourcePeerTest, AnotherHolderStandsInForOneThatDies) {
  LoadResident("replicate");
  const Ticket ticket = Begin(OnFour());
  cluster_.RestartWorker(4);
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_GT(ticket->load.report().reassigned_blocks(), 0U);
  EXPECT_EQ(FromStorage(), 0);
}

TEST_F(SourcePeerTest, StorageStandsInForSourcePeersThatFailOrHang) {
  LoadResident("fsdp");
  const Ticket ticket = Begin(OnFour());
  ASSERT_TRUE(Host(4).worker.Attach(/*trainer=*/true));
  Machine(5).pace.hung = true;
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_EQ(Counted("peer transfer failed"), 1);
  EXPECT_GT(Counted("storage stood in"), kBlocks / 2);
}

TEST_F(SourcePeerTest, ATrainersWeightsAreNoSource) {
  LoadResident("fsdp");
  ASSERT_TRUE(Host(4).worker.Attach(/*trainer=*/true));
  const Ticket ticket = Begin(OnFour());
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_EQ(Counted("peer transfer failed"), 0);
  EXPECT_NEAR(Counted("block read"), kBlocks / 2.0, 2);
  EXPECT_NEAR(Counted("block sent by a source peer"), kBlocks / 2.0, 2);
}

TEST_F(SourcePeerTest, NeitherOtherFilesNorAReplacedVersionIsASource) {
  LoadResident("replicate");
  v1::LoadRequest again = ModelRequest("resident", kMebibytes, {"w4", "w5"});
  again.set_replace(true);
  WL_ASSERT_OK(Finish(Submit(again)));
  GiveOwnCopy(0);
  WL_ASSERT_OK(Finish(Submit(OnFour())));
  EXPECT_EQ(Counted("block sent by a source peer") + Counted("peer transfer failed"), 0);
}

TEST_F(SourcePeerTest, ARestartOfTheCoordinatorEndsThePeerTransfers) {
  LoadResident("replicate");
  Begin(OnFour());
  ASSERT_FALSE(Host(4).worker.peer_transfers().empty());
  RestartCoordinator();
  cluster_.Run(absl::Seconds(3));
  EXPECT_TRUE(Host(4).worker.peer_transfers().empty());
}

}  // namespace
}  // namespace weightlift
