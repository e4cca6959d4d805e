#include "coordinator/simulation/fixture.h"

namespace weightlift {
namespace {

using ::absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Loads that lose a worker on the way.
class MissingRankTest : public SharedStorageFixture {
 protected:
  static v1::LoadRequest OnAnyFour() {
    v1::LoadRequest request = ModelRequest("m", kMebibytes, {});
    request.set_hosts(4);
    return request;
  }
  // Kills a host in that phase, and returns once its rank is missing and the others have staged.
  Ticket Lose(int host, const v1::LoadRequest& request, Load::Phase phase) {
    Ticket ticket = Submit(request);
    RunUntil([&] { return ticket->load.phase() == phase; });
    cluster_.RestartWorker(host);
    cluster_.Run(absl::Seconds(10));
    for (int other = 0; other < 4; ++other) {
      EXPECT_EQ(ticket->load.ranks()[other].staged.has_value(), other != host);
    }
    return ticket;
  }
};

TEST_F(MissingRankTest, TheOthersWaitStagedForAReplacementThatLoadsOnlyItsOwnPart) {
  const Ticket ticket = Lose(1, OnFour(), Load::Phase::kStaging);
  cluster_.Run(absl::Minutes(1));
  EXPECT_EQ(View(ticket).state(), v1::Model::LOADING);
  EXPECT_THAT(View(ticket).detail(), HasSubstr("waiting for a replacement for worker w1"));
  EXPECT_FALSE(Host(0).worker.Attach());
  EXPECT_EQ(Counted("block read"), kBlocks);
  cluster_.Connect(1);
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_EQ(BlocksRead(ticket, 1), uint64_t{kBlocks});
  EXPECT_EQ(Counted("block read"), 2 * kBlocks);
}

TEST_F(MissingRankTest, OthersSendToAReplacementThatLacksTheFiles) {
  const Ticket ticket = Lose(1, OnFour(), Load::Phase::kStaging);
  Machine(1).files.fill({.present = false});
  cluster_.Connect(1);
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_EQ(BlocksRead(ticket, 1), 0U);
}

TEST_F(MissingRankTest, NothingIsHashedAheadWhereAllShareTheFiles) {
  const Ticket ticket = Lose(1, OnFour(), Load::Phase::kPreparing);
  cluster_.Connect(1);
  WL_EXPECT_OK(Finish(ticket));
  EXPECT_EQ(Counted("hashed"), 0);
}

TEST_F(MissingRankTest, AReplacementIsComparedWithHashesTakenAhead) {
  v1::LoadRequest request = OnFour();
  request.mutable_spec()->set_strategy("local");
  for (const int host : {1, 2}) GiveOwnCopy(host);
  const Ticket same = Lose(1, request, Load::Phase::kPreparing);
  cluster_.Connect(1);
  WL_EXPECT_OK(Finish(same));

  const Ticket other = Lose(1, request, Load::Phase::kPreparing);
  GiveOwnCopy(1, /*content=*/1);
  cluster_.Connect(1);
  EXPECT_THAT(Finish(other), IsError(StatusCode::kFailedPrecondition, "another fine-tune"));
}

TEST_F(MissingRankTest, ACopyWithNothingToCompareItWithIsNotRead) {
  v1::LoadRequest request = OnFour();
  request.mutable_spec()->set_strategy("local");
  const Ticket ticket = Lose(1, request, Load::Phase::kStaging);
  GiveOwnCopy(1);
  cluster_.Connect(1);
  EXPECT_THAT(Finish(ticket), IsError(StatusCode::kFailedPrecondition, "no longer be compared"));
}

TEST_F(MissingRankTest, FailsOnceNobodyHasTheFiles) {
  for (const int host : {1, 2, 3}) Machine(host).files.fill({.present = false});
  const Ticket ticket = Begin(OnFour());
  cluster_.RestartWorker(0);
  GiveOwnCopy(0);
  cluster_.Connect(0);
  EXPECT_THAT(Finish(ticket), IsError(StatusCode::kFailedPrecondition, "no host is left"));
}

TEST_F(MissingRankTest, AWorkerThatComesBackKeepsItsPart) {
  const Ticket ticket = Begin(OnFour());
  cluster_.Disconnect(2);
  RunUntil([&] { return ticket->load.ranks()[2].missing(); });
  cluster_.Connect(2);
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_EQ(ticket->load.ranks()[2].predecessors, 0);
}

TEST_F(MissingRankTest, ASpareNeedsTheIndexAndTheMemory) {
  for (int host = 0; host < 6; ++host) Machine(host).host_index = host;
  cluster_.Run(absl::Seconds(1));
  const Ticket ticket = Lose(2, OnAnyFour(), Load::Phase::kStaging);
  Machine(5).host_index = 2;
  Machine(5).capacity = 2 * kMiB;
  cluster_.Run(absl::Seconds(2));
  EXPECT_THAT(View(ticket).detail(), HasSubstr("worker w5: the load does not fit"));
  Machine(5).capacity = kMebibytes * kMiB;
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_THAT(ticket->load.record().workers(), ElementsAre("w0", "w1", "w5", "w3"));
}

TEST_F(MissingRankTest, TheRecordOfAnEvictedWorkerMisleadsNoSuccessor) {
  const Ticket ticket = Begin(OnAnyFour());
  Host(1).paused = true;
  cluster_.Disconnect(1);
  WL_ASSERT_OK(Finish(ticket));

  cluster_.RestartCoordinator();
  Host(1).paused = false;
  ASSERT_EQ(UsedMiB(1), kMebibytes);
  cluster_.Connect(1);
  cluster_.Run(absl::Seconds(5));
  for (const int host : {0, 2, 3, 4}) cluster_.Connect(host);
  cluster_.Run(absl::Seconds(5));
  EXPECT_EQ(Get("m").state(), v1::Model::READY);
  EXPECT_EQ(Get("m").hosts(1).worker_id(), "w4");
  EXPECT_EQ(UsedMiB(1), 0U);
}

TEST_F(MissingRankTest, AnEvictedWorkersPartIsDropped) {
  const Ticket ticket = Begin(OnAnyFour());
  cluster_.Disconnect(1);
  RunUntil([&] { return ticket->load.record().workers(1) == "w4"; });
  ASSERT_EQ(UsedMiB(1), kMebibytes);
  cluster_.Connect(1);
  WL_ASSERT_OK(Finish(ticket));
  EXPECT_EQ(UsedMiB(1), 0U);
}

TEST_F(MissingRankTest, ADeadlineOrACancelFreesAll) {
  v1::LoadRequest request = OnFour();
  request.set_wait_seconds(15);
  EXPECT_THAT(Finish(Lose(3, request, Load::Phase::kStaging)),
              IsError(StatusCode::kDeadlineExceeded, "worker w3: its connection was lost"));
  EXPECT_EQ(UsedMiB(0), 0U);

  cluster_.Connect(3);
  const Ticket ticket = Lose(3, OnFour(), Load::Phase::kStaging);
  WL_ASSERT_OK(cluster_.coordinator().Cancel("m", absl::CancelledError("stop"), cluster_.now()));
  EXPECT_THAT(Finish(ticket), IsError(StatusCode::kCancelled, "stop"));
  EXPECT_EQ(UsedMiB(0), 0U);
}

TEST_F(MissingRankTest, FailsWhenNoHostIsLeft) {
  const Ticket ticket = Begin(OnFour());
  for (int host = 0; host < 4; ++host) cluster_.Disconnect(host);
  EXPECT_THAT(Finish(ticket), IsError(StatusCode::kAborted, "its connection was lost"));
}

TEST_F(MissingRankTest, ALoadThatKeepsKillingItsWorkerEnds) {
  const Ticket ticket = Submit(OnFour());
  RunUntil([&] {
    if (UsedMiB(1) > 0) {
      cluster_.RestartWorker(1);
      cluster_.Connect(1);
    }
    return !ticket->running();
  });
  EXPECT_THAT(Finish(ticket), IsError(StatusCode::kAborted, "after 5 replacements"));
}

}  // namespace
}  // namespace weightlift
