#include <malloc.h>

#include "loader/checkpoint/manifest_wire.h"
#include "worker/testing/worker_fixture.h"

namespace weightlift {
namespace {

using internal::WorkerMessage;
using testing::Ge;

TEST_F(WorkerTest, GoesThroughThePhasesAsCommanded) {
  const Command prepare = Scan(Record(1));
  Reach(1, LoadTaskState::SCANNED);
  Send(prepare);
  Reach(1, LoadTaskState::PREPARED);
  EXPECT_TRUE(LoadTaskOf(1).device_bytes().empty());
  Send(1, &Command::mutable_stage);
  Until([&] { return last_.contains(WorkerMessage::kStaged); });
  EXPECT_EQ(last_[WorkerMessage::kStaged].staged().report().storage_bytes(), 2 * kRowBytes);
  Reach(1, LoadTaskState::STAGED);
  EXPECT_THAT(LoadTaskOf(1).device_bytes(), testing::ElementsAre(Ge(kRowBytes), Ge(kRowBytes)));
  EXPECT_TRUE(worker_->IsBusy());
  Send(1, &Command::mutable_commit);
  Reach(1, LoadTaskState::COMMITTED);
  EXPECT_FALSE(worker_->IsBusy());
  Drop(1);
  EXPECT_EQ(state_.load_tasks_size(), 0);
}

TEST_F(WorkerTest, RefusesAVersionBelowOneThatItHasHad) {
  Load(Record(5));
  Send(ScanOf(Record(2)));
  Reach(2, LoadTaskState::FAILED);
  EXPECT_THAT(LoadTaskOf(2).error().message(), testing::HasSubstr("already had version 5 of 'm'"));
}

TEST_F(WorkerTest, RepeatedEarlyAndLateCommandsDoNoHarm) {
  const internal::LoadRecord record = Record(1);
  const auto send_the_rest = [&] {
    Send(1, &Command::mutable_describe);
    Send(1, &Command::mutable_orders);
    Send(1, &Command::mutable_peers);
    Send(1, &Command::mutable_hash);
    Send(1, &Command::mutable_stage);
    Send(1, &Command::mutable_commit);
  };
  send_the_rest();
  Send(1, &Command::mutable_drop);
  Refresh();
  EXPECT_EQ(state_.load_tasks_size(), 0);

  const Command prepare = Scan(record);
  EXPECT_EQ(Scan(record).prepare().manifest(), prepare.prepare().manifest());
  Send(1, &Command::mutable_commit);
  for (int i = 0; i < 3; ++i) Send(prepare);
  Send(1, &Command::mutable_stage);
  Reach(1, LoadTaskState::STAGED);
  Send(1, &Command::mutable_commit);
  const uint64_t read = storage_.bytes;
  last_.clear();
  Send(ScanOf(record));
  Send(prepare);
  send_the_rest();
  Refresh();
  EXPECT_TRUE(last_.contains(WorkerMessage::kStaged));
  EXPECT_EQ(last_[WorkerMessage::kRecord].record().request().name(), "m");
  EXPECT_EQ(LoadTaskOf(1).phase(), LoadTaskState::COMMITTED);
  EXPECT_EQ(Attach(kRead).value().Bytes(0), Row(1, 0));
  EXPECT_EQ(storage_.bytes, read);
}

TEST_F(WorkerTest, AFailedLoadHoldsNothingAndLeavesTheOldVersion) {
  Load(Record(1));
  Send(Scan(Record(2)));
  Reach(2, LoadTaskState::PREPARED);
  storage_.fail = true;
  Send(2, &Command::mutable_stage);
  EXPECT_THAT(Failure(2), IsError(Code::kDataLoss, "bad sector"));
  EXPECT_TRUE(LoadTaskOf(2).device_bytes().empty());
  Send(2, &Command::mutable_commit);
  EXPECT_THAT(Attach(kRead, 0, 2), IsError(Code::kNotFound, "version 2"));
  EXPECT_EQ(Attach(kRead).value().Bytes(0), Row(1, 0));
}

TEST_F(WorkerTest, PromisesOnlyMemoryThatIsUntouchedAndDropsWithoutBlocking) {
  for (const Sharing sharing : {Sharing::kPrivate, Sharing::kShareable}) {
    options_.host.sharing = sharing;
    Restart();
    internal::LoadRecord record = Record(1);
    record.mutable_request()->mutable_spec()->set_staging_bytes(kPageBytes);
    Send(Scan(record));
    Reach(1, LoadTaskState::PREPARED);
    storage_.held = 0;
    storage_.hold = true;
    Send(1, &Command::mutable_stage);
    Reach(1, LoadTaskState::READING);
    EXPECT_EQ(state_.pools(0).promised_bytes(), kPageBytes + 2 * LoadTaskOf(1).device_bytes(0));
    ASSERT_TRUE(Eventually([&] { return storage_.held > 0; }));
    Drop(1, LoadTaskState::DROPPING);
    EXPECT_FALSE(worker_->IsBusy());  // Its read may never end.
    storage_.Resume();
    Reach(1, LoadTaskState::PHASE_UNSPECIFIED);
    EXPECT_EQ(state_.pools(0).promised_bytes(), 0);
  }
}

TEST_F(WorkerTest, AWrongCommandIsAnError) {
  const auto resize = [](Command::Prepare& prepare) {
    const Manifest manifest = DecodeManifest(prepare.manifest()).value();
    std::vector<StoredFile> files = manifest.files();
    ++files[0].size;
    prepare.set_manifest(EncodeManifest(Manifest::Create(files, manifest.tensors()).value()));
  };
  const std::vector<std::pair<std::function<void(Command::Prepare&)>, std::string>> cases = {
      {[](auto& p) { p.set_manifest("junk"); }, "malformed"},
      {[](auto& p) { p.mutable_record()->clear_hosts(); }, "other devices"},
      {[](auto& p) { p.mutable_record()->mutable_hosts(0)->set_devices(0); }, "other devices"},
      {[](auto& p) { p.mutable_record()->mutable_hosts(0)->set_cuda(true); }, "other devices"},
      {[](auto& p) { p.mutable_record()->set_workers(0, "w1"); }, "other devices"},
      {[](auto& p) {
         p.mutable_record()->add_workers("w1");
         p.mutable_record()->add_hosts()->set_devices(UINT32_MAX);
       },
       "devices"},
      {[](auto& p) { p.clear_record(); }, "another load"},
      {[](auto& p) { p.mutable_record()->clear_request(); }, "no checkpoint"},
      {[](auto& p) { p.add_replaces(1); }, "itself"},
      {resize, "was truncated"},
  };
  const Command good = Scan(Record(1));
  for (const auto& [spoil, message] : cases) {
    Drop(1);
    Command command = good;
    spoil(*command.mutable_prepare());
    Send(command);
    EXPECT_THAT(Failure(1).message(), testing::HasSubstr(message));
  }
  Send(Command());
  Send(ScanOf({}));
  EXPECT_THAT(Failure(0), IsError(Code::kInvalidArgument, "empty"));
}

TEST_F(WorkerTest, DrainingFinishesWhatHasBegunAndRefusesTheRest) {
  const Command prepare = Scan(Record(1));
  worker_->Drain();
  Until([&] { return state_.draining(); });
  Send(ScanOf(Record(2)));
  EXPECT_THAT(Failure(2), IsError(Code::kUnavailable, "shutting down"));
  Drop(2);
  Send(prepare);
  Send(1, &Command::mutable_stage);
  Reach(1, LoadTaskState::STAGED);
}

TEST_F(WorkerTest, SendsAStateFirstAfterReconnecting) {
  Load(Record(1));
  Refresh();
  // The task's thread may announce its change only after that has been seen.
  EXPECT_TRUE(Eventually([&] { return worker_->Collect(absl::UnixEpoch()).empty(); }));
  worker_->Reconnected();
  EXPECT_EQ(worker_->Collect(absl::UnixEpoch()).size(), 1);
  Send(1, &Command::mutable_describe);
  worker_->Reconnected();
  const std::vector<WorkerMessage> messages = worker_->Collect(absl::UnixEpoch());
  ASSERT_EQ(messages.size(), 2);
  EXPECT_TRUE(messages[0].has_state());
}

TEST_F(WorkerTest, AMemoryLimitIsAPoolOfEachDevice) {
  options_.memory_limit = kGiB;
  Restart();
  const auto used = [&](int device) {
    const std::string& key = *state_.devices(device).pools().rbegin();
    return kGiB - std::ranges::find(state_.pools(), key, &internal::Pool::key)->free_bytes();
  };
  Load(Record(1));
  const uint64_t bytes = LoadTaskOf(1).device_bytes(0);
  EXPECT_EQ(used(0), bytes);
  Program program = Attach(kRead, 1).value();
  Drop(1, LoadTaskState::RETIRED);
  EXPECT_EQ(used(0), 0);
  EXPECT_EQ(used(1), bytes);
}

TEST_F(WorkerTest, SurvivesWhenNoThreadCanStart) {
  {
    const NoNewThreads limit;
    Send(ScanOf(Record(1)));
    EXPECT_THAT(Failure(1), IsError(Code::kResourceExhausted, "thread"));
    EXPECT_THAT(Attach(kRead), IsError(Code::kResourceExhausted, "thread"));
    Drop(1);
  }
  Load(Record(1));
  WL_EXPECT_OK(Attach(kRead));
}

TEST_F(WorkerTest, StaysFlatOver500Cycles) {
  internal::LoadRecord record = Record(1);
  const auto cycle = [&](int count) {
    for (int i = 0; i < count; ++i) {
      record.set_id(record.id() + 1);
      Load(record);
      WL_ASSERT_OK(Attach(i % 2 == 0 ? kRead : kOwn));
      Drop(record.id());
    }
  };
  const auto heap = [] { return mallinfo().uordblks; };  // NOLINT(concurrency-mt-unsafe)
  const int64_t descriptors = CountOwn("fd");
  cycle(20);
  const int64_t threads = CountOwn("task");
  const int bytes = heap();
  cycle(Rounds(500));
  EXPECT_TRUE(Eventually([&] { return CountOwn("fd") <= descriptors; }));
  EXPECT_TRUE(Eventually([&] { return CountOwn("task") <= threads; }));
  EXPECT_LT(heap(), bytes + 128 * 1024);
}

}  // namespace
}  // namespace weightlift
