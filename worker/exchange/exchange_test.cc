#include <array>
#include <filesystem>

#include "loader/device/stand_in/testing.h"
#include "loader/pipeline/staging_ring.h"
#include "worker/exchange/checksum.h"
#include "worker/exchange/exchange_fixture.h"

namespace weightlift {
namespace {

using Fate = FakeNetwork::Fate;

constexpr std::array kSplits = {
    "",
    R"({"dim": 0, "axes": ["a", "b"]})",
    R"({"dim": 1, "axes": ["b", "a"]})",
    R"({"dim": 2, "axes": ["b"], "granule": 2})",
    R"({"dim": 1, "axes": ["a"]}, {"dim": 2, "axes": ["b"], "granule": 2})",
    R"({"dim": 0, "axes": ["b"], "segments": [1, 2]}, {"dim": 2, "axes": ["a"], "granule": 2})",
};

std::vector<TensorSpec> RandomTensors(std::mt19937& random) {
  constexpr std::array kTypes = {DType::kU8, DType::kF32, DType::kF4};
  std::vector<TensorSpec> tensors;
  for (uint64_t i = 0, count = 1 + random() % 6; i < count; ++i) {
    const uint64_t columns = 2 * (random() % (random() % 2 == 0 ? 10 : 6000));
    tensors.push_back({absl::StrCat(i), {3, random() % 6, columns}, kTypes[random() % 3]});
  }
  return tensors;
}

JobShape RandomShape(std::mt19937& random) {
  JobShape shape{.splits = kSplits[random() % kSplits.size()],
                 .hosts = static_cast<uint32_t>(2 + random() % 3),
                 .staging_bytes = kPageBytes << random() % 4 * 4};
  shape.devices = shape.hosts == 3 ? 2 : 1 + random() % 2;
  return shape;
}

TEST(Exchange, GivesEveryHostItsBytesAsPlannedWithAnyBudget) {
  std::mt19937 random(1);
  for (int round = 0; round < Rounds(60); ++round) {
    SCOPED_TRACE(round);
    const RandomCheckpoint checkpoint(RandomTensors(random), 8 + random() % 5000);
    FakeNetwork network;
    TestJob job(checkpoint, RandomShape(random));
    TestExchange exchange(network, job);
    const std::vector<Traffic> planned = exchange.Start();
    exchange.AwaitTasks();
    uint64_t read = 0;
    for (const TestHost& host : job.hosts) read += host.storage.bytes;
    EXPECT_EQ(read, checkpoint.manifest->bytes());
    exchange.ExpectExact();
    for (size_t i = 0; i < planned.size(); ++i) {
      EXPECT_EQ(exchange.CountsOf(i).storage_bytes(), planned[i].storage_bytes);
      EXPECT_EQ(exchange.CountsOf(i).sent_bytes(), planned[i].sent_bytes);
      EXPECT_EQ(exchange.CountsOf(i).received_bytes(), planned[i].received_bytes);
      EXPECT_LE(planned[i].received_bytes, job.hosts[i].BytesIn(*job.hosts[i].weights).size());
    }
  }
}

TEST(Exchange, TakesResidentWeightsIntoAnyOtherLayout) {
  std::mt19937 random(2);
  for (int round = 0; round < Rounds(60); ++round) {
    SCOPED_TRACE(round);
    const RandomCheckpoint checkpoint(RandomTensors(random));
    FakeNetwork network;
    TestJob resident(checkpoint, RandomShape(random));
    TestJob job(checkpoint, RandomShape(random));
    std::vector<bool> serves(resident.hosts.size(), true);
    if (round % 2 == 1) serves[random() % serves.size()] = false;
    TestExchange exchange(network, job, &resident, serves);
    exchange.relays = true;
    exchange.Start();
    exchange.AwaitTasks();
    for (const TestHost& host : job.hosts) EXPECT_TRUE(round % 2 == 1 || host.storage.bytes == 0);
    exchange.ExpectExact();
  }
}

TEST(Exchange, RelaysGiveEveryHostItsBytesOnceFromFewHolders) {
  std::mt19937 random(4);
  uint64_t relayed = 0;
  for (int round = 0; round < Rounds(40); ++round) {
    SCOPED_TRACE(round);
    const RandomCheckpoint checkpoint(RandomTensors(random), 8 + random() % 5000);
    FakeNetwork network;
    JobShape shape = RandomShape(random);
    shape.hosts *= 2;
    shape.hosts_per_machine = 1 + random() % 3;
    TestJob job(checkpoint, shape);
    TestExchange exchange(network, job);
    exchange.relays = true;
    const std::vector<Traffic> planned = exchange.Start(/*holders=*/1 + random() % 2);
    exchange.ExpectExact();
    for (size_t i = 0; i < planned.size(); ++i) {
      EXPECT_EQ(exchange.CountsOf(i).received_bytes(), planned[i].received_bytes);
      relayed += exchange.senders[i]->State().relays_taken();
    }
  }
  EXPECT_GT(relayed, 0);
}

TEST(Exchange, OneHolderSendsOneCopy) {
  const RandomCheckpoint checkpoint({{"w", {3, 100, 2000}}});
  FakeNetwork network;
  TestJob job(checkpoint, {.hosts = 8});
  TestExchange exchange(network, job);
  exchange.relays = true;
  exchange.Start(/*holders=*/1);
  exchange.ExpectExact();
  EXPECT_EQ(exchange.CountsOf(0).sent_bytes(), checkpoint.manifest->bytes());
  for (size_t i = 1; i < 8; ++i)
    EXPECT_LE(exchange.CountsOf(i).sent_bytes(), checkpoint.manifest->bytes());
}

TEST(Exchange, AMachineGetsEachByteOnce) {
  const RandomCheckpoint checkpoint({{"w", {3, 100, 2000}}});
  std::atomic<uint64_t> crossed = 0;
  FakeNetwork network;
  network.SetHook([&](const FakeNetwork::Message& message) {
    if (message.from / 3 != message.to / 3) crossed += message.payload.size();
    return Fate::kDeliver;
  });
  TestJob job(checkpoint, {.hosts = 6, .hosts_per_machine = 3});
  TestExchange exchange(network, job);
  exchange.Start();
  exchange.ExpectExact();
  EXPECT_EQ(crossed, checkpoint.manifest->bytes());  // Half of it each way.
}

TEST(Exchange, ServesBoxesThatOverlap) {
  std::mt19937 random(3);
  const auto box = [&](const Dims& shape) -> std::optional<TensorBox> {
    if (random() % 5 == 0) return std::nullopt;
    TensorBox some;
    for (const uint64_t size : shape) {
      const uint64_t half = size / 4 * 2;  // Even, for the types that pack two elements in a byte.
      some.origin.push_back(random() % 2 * half);
      some.extent.push_back(random() % 2 == 0 ? half : size - some.origin.back());
    }
    return some;
  };
  for (int round = 0; round < Rounds(40); ++round) {
    SCOPED_TRACE(round);
    const RandomCheckpoint checkpoint(RandomTensors(random));
    FakeNetwork network;
    TestJob job(checkpoint, {.hosts = 2, .devices = 3, .staging_bytes = 64 * kKiB, .box = box});
    TestExchange exchange(network, job);
    exchange.Start();
    exchange.ExpectExact();
  }
}

TEST(Exchange, KeepsTheRulesOfCuda) {
  StandIn stand_in;
  uint64_t checked_bytes = 0;
  {
    const RandomCheckpoint checkpoint({{"w", {3, 40, 3000}}, {"v", {3, 1, 20}}});
    FakeNetwork network;
    TestJob resident(checkpoint, {kSplits[3], 2, 2, kMiB, DeviceKind::kCuda});
    TestJob job(checkpoint, {kSplits[4], 2, 2, kMiB, DeviceKind::kCuda});
    TestExchange exchange(network, job, &resident, {true, true});
    exchange.Start();
    exchange.ExpectExact();
    // The test itself reads every shard back twice.
    for (const TestHost& host : job.hosts) {
      for (const DeviceNeeds& needs : host.plan.devices()) checked_bytes += 2 * needs.weight_bytes;
    }
  }
  StagingRing::FreeIdle();
  const StandInLog log = stand_in.Finish();
  EXPECT_THAT(log.problems, testing::IsEmpty());
  EXPECT_EQ(log.pageable_copies, 0);
  EXPECT_EQ(log.slow_bytes_back, checked_bytes);
}

TEST(Exchange, RelaysReadBackFromAGpuIntoPinnedMemory) {
  StandIn stand_in;
  {
    const RandomCheckpoint checkpoint({{"w", {3, 40, 3000}}});
    FakeNetwork network;
    TestJob job(checkpoint, {kSplits[3], 6, 1, kMiB, DeviceKind::kCuda});
    TestExchange exchange(network, job);
    exchange.relays = true;
    exchange.Start(/*holders=*/1);
    exchange.ExpectExact();
    EXPECT_GT(exchange.CountsOf(1).sent_bytes() + exchange.CountsOf(4).sent_bytes(), 0);
  }
  StagingRing::FreeIdle();
  const StandInLog log = stand_in.Finish();
  EXPECT_THAT(log.problems, testing::IsEmpty());
  EXPECT_EQ(log.pageable_copies, 0);
}

TEST(Exchange, RotatesItsLinksThroughThePool) {
  const RandomCheckpoint checkpoint({{"w", {40, 1, 500}}});
  FakeNetwork network;
  TestJob job(checkpoint, {.hosts = 20, .staging_bytes = kPageBytes});
  TestExchange exchange(network, job);
  exchange.Start();
  exchange.ExpectExact();
  EXPECT_EQ(network.MostLinksAtOnce(1), TestExchange::kMaxLinks);
  EXPECT_GE(network.LinksMade(1), 19);
}

// An exchange among four hosts, on a network and storage that can be made to fail.
class Faults : public testing::Test {
 protected:
  ~Faults() override {
    for (TestHost& host : job_.hosts) host.storage.Resume();
  }

  // Applies `fault` to the first `times` messages to host 1.
  void Strike(int times, const std::function<Fate(const FakeNetwork::Message&)>& fault) {
    network_.SetHook([this, times, fault](const FakeNetwork::Message& message) {
      return message.to == 1 && struck_++ < times ? fault(message) : Fate::kDeliver;
    });
  }

  const RandomCheckpoint checkpoint_{{{"w", {3, 100, 2000}}}};
  std::atomic<int> struck_ = 0;
  FakeNetwork network_;
  TestJob job_{checkpoint_, {.splits = kSplits[3]}};
  TestExchange exchange_{network_, job_};
};

TEST_F(Faults, ACorruptMessageIsRefusedAndFetchedAgain) {
  std::atomic<size_t> turn = 0;
  Strike(41, [&](const FakeNetwork::Message& message) {
    const size_t at = turn++;
    (at < message.label.size() ? message.label[at] : message.payload.back()) ^= std::byte{1};
    return Fate::kDeliver;
  });
  exchange_.Start();
  exchange_.AwaitTasks();
  EXPECT_TRUE(exchange_.Repair(1, 2));
  exchange_.ExpectExact();
  EXPECT_EQ(exchange_.CountsOf(1).corrupt_messages(), 41);
}

TEST_F(Faults, ACutLinkIsMadeAgainWithNoMoreReads) {
  Strike(2, [&](const auto&) { return struck_ == 1 ? Fate::kCutBefore : Fate::kCutAfter; });
  const std::vector<Traffic> planned = exchange_.Start();
  exchange_.ExpectExact();
  EXPECT_GT(struck_, 2);
  for (size_t i = 0; i < planned.size(); ++i) {
    EXPECT_EQ(exchange_.CountsOf(i).storage_bytes(), planned[i].storage_bytes);
  }
}

TEST_F(Faults, AHostThatCannotBeReachedReadsForItself) {
  Strike(INT_MAX, [](const auto&) { return Fate::kCutBefore; });
  exchange_.Start();
  exchange_.AwaitTasks();
  EXPECT_THAT(exchange_.CountsOf(0).fallbacks(),
              testing::Contains(testing::HasSubstr("sending to host 1 failed")));
  EXPECT_TRUE(exchange_.Repair(1, 1));
  exchange_.ExpectExact();
  EXPECT_EQ(exchange_.CountsOf(1).received_bytes(), 0);
}

TEST_F(Faults, APausedHostGetsNoMoreThanItsWindowAndHoldsUpNobodyOnceAbsent) {
  std::atomic<uint64_t> unanswered = 0;
  Strike(INT_MAX, [&](const FakeNetwork::Message& message) {
    unanswered += message.payload.size();
    return Fate::kHold;
  });
  exchange_.Start();
  // Three senders have two blocks each, which is three messages or four.
  TestExchange::Until([&] { return network_.held() >= 3 * 3; });
  const std::string address = std::exchange(*exchange_.peers.mutable_addresses(1), "");
  exchange_.SendPeers();
  exchange_.AwaitTasks();
  EXPECT_LE(unanswered, ExchangePlan(job_.plan).staging().block_bytes * 2 * 3);
  for (const uint32_t host : {0, 2, 3}) exchange_.ExpectExact(host);

  network_.SetHook([](const auto&) { return Fate::kDeliver; });
  exchange_.peers.set_addresses(1, address);
  exchange_.SendPeers();
  EXPECT_TRUE(exchange_.Repair(1, 0));
  exchange_.ExpectExact(1);
}

TEST_F(Faults, AHostWhoseReadsHangIsStillFilled) {
  FaultyStorage& storage = job_.hosts[1].storage;
  storage.hold = true;
  exchange_.Start();
  TestExchange::Until([&] { return storage.held == 2; });
  EXPECT_EQ(exchange_.senders[1]->State().reads(), 2);
  exchange_.Give(0, exchange_.StealFrom(1));
  WL_EXPECT_OK(exchange_.Fill(1));
  const std::string filled = job_.hosts[1].BytesIn(*job_.hosts[1].weights);
  for (const uint32_t host : {0, 2, 3}) exchange_.ExpectExact(host);
  EXPECT_TRUE(filled == job_.hosts[3].BytesIn(*job_.hosts[3].weights));
  storage.Resume();
  TestExchange::Until([&] { return exchange_.senders[1]->State().reads() == 0; });
}

TEST_F(Faults, AFailedReadIsAnErrorAndIsNeverDone) {
  job_.hosts[2].storage.fail = true;
  exchange_.Start();
  EXPECT_THAT(exchange_.Fill(2), IsError(absl::StatusCode::kDataLoss, "bad sector"));
  EXPECT_THAT(exchange_.senders[2]->error(), IsError(absl::StatusCode::kDataLoss, "bad sector"));
  const uint64_t done = exchange_.senders[2]->State().tasks(0).done();
  EXPECT_EQ(done, exchange_.StealFrom(2).blocks().runs(0));
}

TEST_F(Faults, NothingIsSentOfAFileThatHasChanged) {
  std::filesystem::resize_file(checkpoint_.path, std::filesystem::file_size(checkpoint_.path) + 1);
  exchange_.Start();
  for (uint32_t host = 0; host < 4; ++host) {
    EXPECT_THAT(exchange_.Fill(host), IsError(absl::StatusCode::kDataLoss, "changed"));
    EXPECT_EQ(exchange_.CountsOf(host).sent_bytes(), 0);
  }
}

TEST_F(Faults, OrdersForAnotherPlanAreRefused) {
  internal::Task task;
  task.mutable_blocks()->add_runs(0);
  task.mutable_blocks()->add_runs(UINT64_MAX);
  exchange_.Give(0, task);
  EXPECT_THAT(exchange_.Fill(0), IsError(absl::StatusCode::kInvalidArgument, "another plan"));
}

TEST_F(Faults, WhatIsWithdrawnIsNotSent) {
  network_.SetHook([](const auto&) { return Fate::kHold; });
  const std::vector<Traffic> planned = exchange_.Start();
  TestExchange::Until([&] { return network_.held() >= 4 * 3 * 3; });
  exchange_.WithdrawAll();
  for (uint32_t host = 0; host < 4; ++host) EXPECT_TRUE(exchange_.Repair(host, host));
  exchange_.ExpectExact();
  network_.SetHook([](const auto&) { return Fate::kDeliver; });
  network_.Release();
  TestExchange::Until([&] { return exchange_.senders[0]->State().rates().bytes_in_flight() == 0; });
  EXPECT_LE(exchange_.CountsOf(0).sent_bytes(),
            ExchangePlan(job_.plan).staging().block_bytes * 2 * 3);
  EXPECT_LT(exchange_.CountsOf(0).sent_bytes(), planned[0].sent_bytes);
}

TEST(Relay, PassesOnNothingThatCameCorruptAndDropsItsBacklogOnceFoundSlow) {
  const RandomCheckpoint checkpoint({{"w", {3, 100, 2000}}});
  std::atomic<int> struck = 0;
  FakeNetwork network;
  network.SetHook([&](const FakeNetwork::Message& message) {
    if (message.from == 0 && message.to == 1 && struck++ < 3) message.payload[0] ^= std::byte{1};
    return message.from == 2 ? Fate::kHold : Fate::kDeliver;
  });
  TestJob job(checkpoint, {});
  TestExchange exchange(network, job);
  exchange.relays = true;
  exchange.Start(/*holders=*/1);
  exchange.AwaitTasks();  // The holder never waits for what a relay has yet to send.
  const auto backlog = [&] {
    const internal::ExchangeState state = exchange.senders[2]->State();
    return state.relays_taken() - state.relays_ended();
  };
  EXPECT_GT(backlog(), 20);
  exchange.peers.add_slow_relays(2);
  exchange.SendPeers();
  EXPECT_LE(backlog(), ExchangePlan(job.plan).staging().pack_slots + 4);
  for (uint32_t host = 1; host < 4; ++host) EXPECT_TRUE(exchange.Repair(host, 0));
  exchange.ExpectExact();
  EXPECT_EQ(exchange.CountsOf(1).corrupt_messages(), 3);
  EXPECT_EQ(exchange.CountsOf(3).corrupt_messages(), 0);
}

TEST(Checksum, IsXxh3WhereverThePiecesEnd) {
  const std::string text = RandomBytes(5000, /*seed=*/1);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(text));
  for (const size_t cut : {0, 1, 255, 256, 1025, 5000}) {
    const std::array halves = {bytes.first(cut), bytes.subspan(cut)};
    EXPECT_EQ(ChecksumOf(halves), XXH3_64bits(text.data(), text.size()));
  }
}

}  // namespace
}  // namespace weightlift
