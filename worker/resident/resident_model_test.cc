// Versions, leases and reloading, as programs see them.
#include <sys/socket.h>

#include "loader/device/stand_in/testing.h"
#include "loader/pipeline/staging_ring.h"
#include "worker/resident/catalog.h"
#include "worker/testing/worker_fixture.h"

namespace weightlift {
namespace {

using testing::ElementsAre;

// A worker that has committed version 1 of "m".
class ResidentModelTest : public WorkerTest {
 protected:
  ResidentModelTest() { Load(record_); }

  void Spoil(uint32_t device) const { ASSERT_TRUE(Attach(kOwn, device).value().Scribble()); }

  Command Replacement(uint64_t load) {
    Command command = Scan(Record(load));
    command.mutable_prepare()->add_replaces(1);
    command.mutable_prepare()->add_replaces(77);  // Which this worker never had.
    return command;
  }

  internal::LoadRecord record_ = Record(1);
};

TEST_F(WorkerTest, SendsOnlyWeightsThatStayAsLoaded) {
  const auto send_resident = [&](const std::function<void()>& meanwhile = [] {}) {
    return worker_->catalog()->Find(1)->ReadForPeers([&](std::span<const Address> /*regions*/) {
      meanwhile();
      return absl::OkStatus();
    });
  };
  Stage(Record(1));
  EXPECT_THAT(send_resident(), IsError(Code::kFailedPrecondition, "not resident"));
  Send(1, &Command::mutable_commit);
  WL_EXPECT_OK(send_resident([&] { WL_EXPECT_OK(Attach(kRead, 1)); }));
  // The trainer is not kept waiting. It is the copy that does not count.
  EXPECT_THAT(send_resident([&] { EXPECT_TRUE(Attach(kOwn).value().Scribble()); }),
              IsError(Code::kFailedPrecondition, "mode own"));
  EXPECT_THAT(send_resident(), IsError(Code::kFailedPrecondition, "mode own"));
  EXPECT_EQ(Attach(kRead).value().Bytes(0), Row(1, 0));
  WL_EXPECT_OK(send_resident());
}

TEST_F(WorkerTest, DescribesShardsAsDTensorWould) {
  internal::LoadRecord record =
      Record(1, {{"a", DType::kI16, {5, 3000}, RandomBytes(30000, 1)}, {"s", DType::kU8, {}, "s"}});
  record.set_workers(0, "other");
  record.add_workers("w0");
  record.mutable_request()->mutable_spec()->set_max_buffer_bytes(kPageBytes);
  Load(record);
  const Program third = Attach(kRead, 0).value();
  EXPECT_EQ(third.response.global_device(), 2);
  EXPECT_EQ(third.response.mesh(), "fsdp=4");
  EXPECT_EQ(third.buffers.size(), 2);
  EXPECT_EQ(third.Bytes(0), RandomBytes(30000, 1).substr(24000));
  const v1::AttachResponse::Form& form = third.response.forms(0);
  EXPECT_EQ(form.dtype(), "I16");
  EXPECT_THAT(form.global_shape(), ElementsAre(5, 3000));
  EXPECT_THAT(form.global_offsets(), ElementsAre(4, 0));
  EXPECT_THAT(form.boxes(0).shape(), ElementsAre(1, 3000));

  const Program last = Attach(kRead, 1).value();
  EXPECT_THAT(last.response.forms(0).shape(), ElementsAre(0, 3000));
  EXPECT_THAT(last.response.forms(0).global_offsets(), ElementsAre(5, 0));
  EXPECT_EQ(last.response.forms(0).boxes_size(), 0);
  EXPECT_EQ(last.Bytes(1), "s");
}

TEST_F(WorkerTest, LeasesADeviceThatHoldsNothing) {
  Load(Record(1, {{"a", DType::kU8, {1}, "a"}}));
  WL_EXPECT_OK(Attach(kOwn, 1));
  Program program = Attach(kOwn, 1).value();
  EXPECT_TRUE(program.buffers.empty());
  Drop(1, LoadTaskState::RETIRED);
  program.HangUp();
  Reach(1, LoadTaskState::PHASE_UNSPECIFIED);
}

TEST_F(ResidentModelTest, ReadIsSharedAndOwnIsSoleOnEachDevice) {
  const Program first = Attach(kRead).value();
  const Program second = Attach(kRead).value();
  EXPECT_EQ(second.Bytes(0), Row(1, 0));
  EXPECT_FALSE(first.Scribble());
  const std::string me = absl::StrCat(" by process ", getpid());
  EXPECT_THAT(Attach(kOwn), IsError(Code::kFailedPrecondition, "mode read" + me));
  const Program owner = Attach(kOwn, 1).value();
  shutdown(owner.socket.get(), SHUT_WR);
  for (const auto mode : {kRead, kOwn}) {
    EXPECT_THAT(Attach(mode, 1), IsError(Code::kFailedPrecondition, "mode own" + me));
  }
  Until([&] { return LoadTaskOf(1).clients() == 3 && LoadTaskOf(1).dirty(); });
}

TEST_F(ResidentModelTest, TheLeaseOfAProgramThatHasGoneIsInNobodysWay) {
  std::atomic<bool> gone = false;
  const Peer peer{.who = "it", .has_hung_up = [&] { return gone.load(); }};
  const Grant unnoticed = worker_->catalog()->Attach(Request(kOwn), peer, {}).value();
  EXPECT_THAT(Attach(kOwn), IsError(Code::kFailedPrecondition, "by it"));
  gone = true;
  for (int i = 0; i < 50; ++i) WL_ASSERT_OK(Attach(kOwn));
  Send(Replacement(2));
  Reach(2, LoadTaskState::PREPARED);
}

TEST_F(ResidentModelTest, WaitsForALeaseThatIsAboutToEnd) {
  options_.timeouts.lease = kForever;
  Restart();
  Load(record_);
  Program dying = Attach(kOwn).value();
  Program next = Ask(Request(kOwn));
  WL_EXPECT_OK(Attach(kRead, 1));
  dying.HangUp();
  WL_EXPECT_OK(next.Finish());
}

TEST_F(ResidentModelTest, GivesTheNewestCommittedVersionOrThePinnedOne) {
  Stage(Record(3));
  EXPECT_EQ(Attach(kRead).value().response.version(), 1);
  Program early = Ask(Request(kRead, 0, 3));
  EXPECT_THAT(Attach(kRead, 0, 4), IsError(Code::kNotFound, "no version 4 of 'm'"));
  Send(3, &Command::mutable_commit);
  WL_ASSERT_OK(early.Finish());
  EXPECT_EQ(early.Bytes(0), Row(3, 0));
  EXPECT_EQ(Attach(kRead, 1, 1).value().Bytes(0), Row(1, 1));
  EXPECT_EQ(Attach(kRead).value().response.version(), 3);
}

TEST_F(ResidentModelTest, NeverGivesAVersionThatIsNotCommitted) {
  Stage(Record(2));
  Program waiting = Ask(Request(kRead, 0, 2));
  Drop(2);
  EXPECT_THAT(waiting.Finish(), IsError(Code::kNotFound, "version 2"));
  options_.timeouts.commit = absl::ZeroDuration();
  Restart();
  Stage(record_);
  EXPECT_THAT(Attach(kRead), IsError(Code::kNotFound, "still loading"));
  EXPECT_THAT(Attach(kRead, 0, 1), IsError(Code::kNotFound, "not been committed"));
}

TEST_F(ResidentModelTest, ADroppedPartLastsAsLongAsItsLeases) {
  const uint64_t bytes = LoadTaskOf(1).device_bytes(1);
  Program first = Attach(kRead, 1).value();
  Drop(1, LoadTaskState::RETIRED);
  EXPECT_THAT(LoadTaskOf(1).device_bytes(), ElementsAre(0, bytes));
  EXPECT_FALSE(worker_->IsBusy());
  EXPECT_THAT(Attach(kRead, 1), IsError(Code::kNotFound, "no model 'm'"));
  EXPECT_THAT(Attach(kRead, 0, 1), IsError(Code::kNotFound, "no version 1"));
  Program second = Attach(kRead, 1, 1).value();
  Until([&] { return LoadTaskOf(1).clients() == 2; });
  first.HangUp();
  Until([&] { return LoadTaskOf(1).clients() == 1; });
  Drop(1, LoadTaskState::RETIRED);
  second.HangUp();
  Reach(1, LoadTaskState::PHASE_UNSPECIFIED);
  EXPECT_EQ(second.Bytes(0), Row(1, 1));
}

TEST_F(ResidentModelTest, TheWorkerEndsWithoutWaitingForPrograms) {
  const Program program = Attach(kRead).value();
  worker_.reset();
  EXPECT_THAT(Attach(kRead), IsError(Code::kNotFound, "holds none"));
  server_.reset();
  EXPECT_EQ(program.Bytes(0), Row(1, 0));
}

TEST_F(ResidentModelTest, ReplacingNeedsNoLeasesAndThenLocksThemOut) {
  Program program = Attach(kRead, 1).value();
  Send(Replacement(2));
  EXPECT_THAT(Failure(2), IsError(Code::kFailedPrecondition, "attached"));
  WL_EXPECT_OK(Attach(kRead));
  program.HangUp();
  for (const uint64_t load : {3, 4}) {
    Send(Replacement(load));
    Reach(load, LoadTaskState::PREPARED);
  }
  Drop(3);
  EXPECT_THAT(Attach(kRead), IsError(Code::kFailedPrecondition, "being replaced"));
  storage_.fail = true;
  Send(4, &Command::mutable_stage);
  EXPECT_THAT(Failure(4), IsError(Code::kDataLoss, "bad sector"));
  WL_EXPECT_OK(Attach(kRead));
}

TEST_F(ResidentModelTest, ReloadsOnlyADirtyDeviceAndIntoNewMemory) {
  for (const auto mode : {kOwn, kRead}) {
    Program old = Attach(kOwn, 1).value();
    old.HangUp();
    Until([&] { return LoadTaskOf(1).dirty() && LoadTaskOf(1).clients() == 0; });
    storage_.bytes = 0;
    const Program next = Attach(mode, 1).value();
    EXPECT_TRUE(old.Scribble());
    EXPECT_EQ(next.Bytes(0), Row(1, 1));
    EXPECT_EQ(Attach(kRead, 0).value().Bytes(0), Row(1, 0));
    EXPECT_EQ(storage_.bytes, kRowBytes);
  }
  Until([&] { return !LoadTaskOf(1).dirty(); });
}

TEST_F(ResidentModelTest, OwnsMemoryThatReadHasSealedByReloadingIt) {
  Program reader = Attach(kRead).value();
  reader.HangUp();
  const Program owner = Attach(kOwn).value();
  EXPECT_EQ(owner.Bytes(0), Row(1, 0));
  EXPECT_TRUE(owner.Scribble());
  EXPECT_EQ(reader.Bytes(0), Row(1, 0));
}

TEST_F(ResidentModelTest, PlacesLargeRunsAlikeWhenReloading) {
  const std::string large = RandomBytes(2 * (kMiB + 3), 5);
  Load(Record(2, {{"a", DType::kU8, {6}, "abcdef"}, {"b", DType::kU8, {2, kMiB + 3}, large}}));
  Spoil(1);
  const Program program = Attach(kRead, 1).value();
  EXPECT_EQ(program.Bytes(0), "def");
  EXPECT_TRUE(program.Bytes(1) == large.substr(kMiB + 3));
}

TEST_F(ResidentModelTest, FreesNothingIfTheFilesAreNoLongerTheSame) {
  WL_EXPECT_OK(Attach(kRead));
  const std::string& path = record_.request().spec().checkpoint();
  std::filesystem::rename(Record(2).request().spec().checkpoint(), path);
  EXPECT_THAT(Attach(kOwn), IsError(Code::kFailedPrecondition,
                                    "changed since the model was loaded; load it again"));
  std::filesystem::remove(path);
  EXPECT_THAT(Attach(kOwn), IsError(Code::kFailedPrecondition, "does not exist; load it again"));
  EXPECT_EQ(Attach(kRead).value().Bytes(0), Row(1, 0));
  Refresh();
  EXPECT_EQ(LoadTaskOf(1).reload_error(), "") << "readers can still attach";
}

TEST_F(ResidentModelTest, AFailureToReloadKeepsTheRoomAndCanBeTriedAgain) {
  const uint64_t bytes = LoadTaskOf(1).device_bytes(0);
  WL_EXPECT_OK(Attach(kRead));
  storage_.fail = true;
  for (const auto mode : {kOwn, kRead}) {
    EXPECT_THAT(Attach(mode), IsError(Code::kFailedPrecondition, "bad sector"));
  }
  Refresh();
  EXPECT_EQ(LoadTaskOf(1).device_bytes(0), bytes);
  EXPECT_EQ(state_.pools(0).promised_bytes(), bytes);
  EXPECT_THAT(LoadTaskOf(1).reload_error(), testing::HasSubstr("bad sector"));
  storage_.fail = false;
  EXPECT_EQ(Attach(kRead).value().Bytes(0), Row(1, 0));
  Until([&] {
    return state_.pools(0).promised_bytes() == 0 && LoadTaskOf(1).reload_error().empty();
  });
}

TEST_F(ResidentModelTest, DevicesReloadTogetherWithinTheBudgetUntilDropped) {
  uint64_t load = 1;
  for (const int at_once : {1, 2}) {
    Drop(load++);
    internal::LoadRecord record = Record(load);
    record.mutable_request()->mutable_spec()->set_staging_bytes(at_once * kPageBytes);
    Load(record);
    Spoil(0);
    Spoil(1);
    storage_.bytes = storage_.held = 0;
    storage_.hold = true;
    std::array programs = {Ask(Request(kOwn, 0)), Ask(Request(kRead, 1))};
    ASSERT_TRUE(Eventually([&] { return storage_.held >= at_once; }));
    Refresh();
    EXPECT_EQ(state_.pools(0).promised_bytes(), at_once * kPageBytes);
    EXPECT_THAT(LoadTaskOf(load).device_bytes(), testing::Each(testing::Ge(kRowBytes)));
    Drop(load, LoadTaskState::DROPPING);
    storage_.Resume();
    for (Program& program : programs)
      EXPECT_THAT(program.Finish(), IsError(Code::kNotFound, "'m'"));
    EXPECT_LE(storage_.bytes, at_once * kPageBytes);
  }
}

TEST_F(WorkerTest, ChoosesAGpuByItsUuid) {
  StandIn driver;
  Restart({.kind = DeviceKind::kCuda, .count = 2});
  Load(Record(1));
  v1::AttachRequest request;
  request.set_name("m");
  Program vague = Ask(request);
  EXPECT_THAT(vague.Finish(), IsError(Code::kInvalidArgument, "names no GPU"));
  ASSERT_EQ(vague.response.worker_uuids_size(), 2);
  request.set_uuid(vague.response.worker_uuids(1));
  Program program = Ask(request);
  WL_EXPECT_OK(program.Finish());
  EXPECT_EQ(program.response.local_device(), 1);
  program = {};

  storage_.bytes = 0;
  WL_EXPECT_OK(Attach(kOwn, 1));
  EXPECT_EQ(storage_.bytes, 0) << "nothing seals a GPU";
  storage_.fail = true;
  EXPECT_THAT(Attach(kOwn, 1), IsError(Code::kFailedPrecondition, "bad sector"));
  Refresh();
  for (const internal::Pool& pool : state_.pools()) {
    const bool its_own = pool.key() == state_.devices(1).pools(0);
    EXPECT_EQ(pool.promised_bytes(), its_own ? LoadTaskOf(1).device_bytes(1) : 0);
  }
  storage_.fail = false;
  WL_EXPECT_OK(Attach(kOwn, 1));
  Restart();
  StagingRing::FreeIdle();
  EXPECT_THAT(driver.Finish().problems, testing::IsEmpty());
}

}  // namespace
}  // namespace weightlift
