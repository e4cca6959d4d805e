// What every transport must do. Each test runs on three parties: threads with a transport each or,
// under `mpirun -np 3`, the ranks.
#include <barrier>
#include <set>
#include <thread>

#include "base/machine.h"
#include "base/testing.h"
#include "transport/mpi/mpi_transport.h"
#include "transport/socket_transport.h"
#include "transport/testing/fake_transport.h"
#include "transport/testing/testing.h"

namespace weightlift {
namespace {

constexpr int kParties = 3;
constexpr uint64_t kLargest = 4 * kMiB;

// One of the three participants of a test, with its transport.
struct Party {
  std::unique_ptr<RecordingPort> Open(uint32_t inbound, uint64_t load = 7,
                                      uint64_t message_bytes = kLargest) const {
    return std::make_unique<RecordingPort>(
        transport,
        PortOptions{.load = load,
                    .peers = addresses,
                    .message_bytes = message_bytes,
                    .outbound_bytes = RecordingPort::kMostOutbound,
                    .inbound_messages = inbound,
                    .connections = 3},
        idle);
  }

  int rank = 0;
  Transport& transport;
  std::vector<std::string> addresses;
  RecordingPort::Idle idle;
  std::function<void()> meet;
};

class ConformanceTest : public testing::TestWithParam<std::string> {
 protected:
  static void SetUpTestSuite() { group = JoinGroup().value().release(); }
  static void TearDownTestSuite() { delete group; }

  static void Play(const std::function<void(const Party&)>& script) {
    GetParam() == "mpi" ? PlayAsRank(script) : PlayAsThreads(script);
  }

 private:
  static void PlayAsThreads(const std::function<void(const Party&)>& script) {
    FakeNetwork network;
    std::vector<std::unique_ptr<Transport>> transports;
    std::vector<std::string> addresses;
    for (int i = 0; i < kParties; ++i) {
      transports.push_back(GetParam() == "fake"
                               ? network.NewTransport()
                               : NewSocketTransport({.listen = NetworkAddress{.host = "127.0.0.1"},
                                                     .tls = GetParam() == "tls",
                                                     .shared_memory = GetParam() == "shm"})
                                     .value());
      addresses.push_back(transports.back()->address());
    }
    std::barrier barrier(kParties);
    std::array<std::jthread, kParties> threads;
    for (int i = 0; i < kParties; ++i) {
      threads[i] = std::jthread([&, i] {
        script({i, *transports[i], addresses, nullptr, [&] { barrier.arrive_and_wait(); }});
        barrier.arrive_and_wait();
      });
    }
  }

  static void PlayAsRank(const std::function<void(const Party&)>& script) {
    CHECK_EQ(group->size(), kParties);
    const std::unique_ptr<MpiPump> pump = MpiPump::Join(*group);
    const std::unique_ptr<Transport> transport = pump->NewTransport();
    const auto idle = [&](const Waker& waker) { pump->Wait(waker, absl::Milliseconds(1)); };
    std::map<int, int> heard;
    int meeting = 0;
    const auto meet = [&] {
      ++meeting;
      for (int to = 0; to < kParties; ++to) {
        if (to != group->rank()) group->Send(to, meeting, std::make_shared<std::string>());
      }
      for (const Waker nobody; heard[meeting] < kParties - 1; idle(nobody)) {
        if (const auto message = group->Poll()) ++heard[message->tag];
      }
    };
    script({group->rank(), *transport, group->AllGather(transport->address()), idle, meet});
    meet();
  }

  static inline Group* group = nullptr;
};

TEST_P(ConformanceTest, AllSendAllSizesToAllThroughOneSlot) {
  Play([](const Party& party) {
    const std::vector<uint64_t> sizes = {1, 47, 4096, 65537, kMiB / 4, kLargest - 1, kLargest};
    const auto own = party.Open(1);
    party.meet();
    std::vector<std::unique_ptr<PeerLink>> links;
    const uint64_t first = 100 * party.rank;
    uint64_t id = first;
    for (const std::string& address : party.addresses) {
      links.push_back(own->port().Connect(address));
      for (const uint64_t bytes : sizes) own->Send(*links.back(), id++, bytes);
    }
    std::set<uint64_t> seen;
    while (seen.size() < kParties * sizes.size()) {
      const std::unique_ptr<Arrival> arrival = own->AwaitArrival();
      EXPECT_EQ(own->arrived(), 0U);
      EXPECT_TRUE(RecordingPort::IsIntact(*arrival));
      EXPECT_EQ(RecordingPort::IdOf(*arrival) % 100 / sizes.size(), uint64_t(party.rank));
      EXPECT_EQ(arrival->is_shared(), links[RecordingPort::IdOf(*arrival) / 100]->shares_memory());
      EXPECT_TRUE(seen.insert(RecordingPort::IdOf(*arrival)).second);
    }
    while (id > first) WL_EXPECT_OK(own->AwaitDone(--id));
    party.meet();
  });
}

TEST_P(ConformanceTest, SeveralArriveBeforeAnyCreditAndEachIsDoneWhenItsArrivalGoes) {
  Play([](const Party& party) {
    const auto own = party.Open(3);
    party.meet();
    const auto link = own->port().Connect(party.addresses[(party.rank + 1) % kParties]);
    for (int id = 0; id < 3; ++id) own->Send(*link, id, kMiB);
    std::map<uint64_t, std::unique_ptr<Arrival>> held;
    while (held.size() < 3) {
      std::unique_ptr<Arrival> arrival = own->AwaitArrival();
      const uint64_t id = RecordingPort::IdOf(*arrival);
      held[id] = std::move(arrival);
    }
    for (const uint64_t id : {1, 2, 0}) {
      party.meet();
      EXPECT_EQ(own->done(), 3 - held.size());
      party.meet();
      EXPECT_TRUE(RecordingPort::IsIntact(*held[id]));
      std::jthread([&] { held.erase(id); }).join();
      WL_EXPECT_OK(own->AwaitDone(id));
    }
    party.meet();
  });
}

TEST_P(ConformanceTest, IdleLinksHoldUpNobody) {
  Play([](const Party& party) {
    constexpr int kLinks = 5;
    constexpr int kBurst = 400;
    const auto own = party.Open(party.rank == 0 ? 2 : 0);
    std::vector<std::unique_ptr<PeerLink>> links;
    party.meet();
    for (int turn = 0; turn < kLinks; ++turn) {
      if (party.rank == 1 + turn % 2) {
        links.push_back(own->port().Connect(party.addresses[0]));
        for (int i = 0; i < kBurst; ++i) own->Send(*links.back(), turn * kBurst + i, 100);
        for (int i = 0; i < kBurst; ++i) WL_EXPECT_OK(own->AwaitDone(turn * kBurst + i));
      }
      for (int i = 0; party.rank == 0 && i < kBurst; ++i) {
        EXPECT_TRUE(RecordingPort::IsIntact(*own->AwaitArrival()));
        EXPECT_LE(own->arrived(), 2U);
      }
      party.meet();
    }
  });
}

TEST_P(ConformanceTest, LoadsAreKeptApartAndMayHaveAPortThatOnlySends) {
  Play([](const Party& party) {
    const auto own = party.Open(1);
    const auto other = party.Open(1, 8);
    const auto sender = party.Open(0);
    Fallbacks fallbacks;
    EXPECT_THAT(party.transport.Open({.load = 7, .inbound_messages = 1}, fallbacks),
                IsError(absl::StatusCode::kAlreadyExists, "port"));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(own->port().outbound_memory().data()) % kPageBytes, 0U);
    EXPECT_EQ(own->port().inbound_memory().size(), kLargest);
    for (const int step : {0, 1}) {
      party.meet();
      const auto link = sender->port().Connect(party.addresses[(party.rank + step) % kParties]);
      sender->Send(*link, step, kMiB);
      EXPECT_TRUE(RecordingPort::IsIntact(*own->AwaitArrival()));
      WL_EXPECT_OK(sender->AwaitDone(step));
    }
    party.meet();
    EXPECT_EQ(other->arrived() + sender->arrived(), 0U);
  });
}

TEST_P(ConformanceTest, WhatCannotBeDeliveredFailsWithItsCause) {
  Play([](const Party& party) {
    const auto own = party.Open(1, 7, kMiB);
    const auto larger = party.Open(0);
    const auto stray = party.Open(0, 8);
    party.meet();
    const auto attempt = [&](RecordingPort& port, const std::string& address, uint64_t id) {
      const auto link = port.port().Connect(address);
      port.Send(*link, id, kMiB + 1);
      return port.AwaitDone(id);
    };
    for (int to = 0; to < kParties; ++to) {
      EXPECT_THAT(attempt(*stray, party.addresses[to], to),
                  IsError(absl::StatusCode::kNotFound, "not receiving"));
      EXPECT_THAT(attempt(*larger, party.addresses[to], to),
                  IsError(absl::StatusCode::kInvalidArgument, "larger"));
    }
    uint64_t id = kParties;
    for (const std::string& garbled : std::vector<std::string>{
             "", "?", "rank:3", "fake:3", party.addresses[0] + ",", "x" + party.addresses[0]}) {
      EXPECT_THAT(attempt(*larger, garbled, id++),
                  IsError(absl::StatusCode::kInvalidArgument, "garbled"));
    }
    party.meet();
    EXPECT_EQ(own->arrived(), 0U);
  });
}

TEST_P(ConformanceTest, APortThatClosesEndsWhatWaitsForIt) {
  Play([](const Party& party) {
    auto own = party.Open(party.rank == 0 ? 1 : 0);
    party.meet();
    if (party.rank == 0) {
      party.meet();
      own->AwaitArrival().reset();
      own.reset();
      return party.meet();
    }
    const auto link = own->port().Connect(party.addresses[0]);
    for (int id = 0; id < 4; ++id) own->Send(*link, id, kLargest);
    party.meet();
    party.meet();
    own->Send(*link, 4, 1);
    for (int id = 0; id < 4; ++id) own->AwaitDone(id).IgnoreError();
    EXPECT_THAT(own->AwaitDone(4), IsError(absl::StatusCode::kNotFound, "not receiving"));
  });
}

TEST_P(ConformanceTest, AnArrivalOutlivesItsSendersPortAndTheRestIsDropped) {
  Play([](const Party& party) {
    auto own = party.Open(party.rank == 0 ? 1 : 0);
    party.meet();
    if (party.rank == 0) {
      const std::unique_ptr<Arrival> arrival = own->AwaitArrival();
      party.meet();
      party.meet();
      EXPECT_TRUE(RecordingPort::IsIntact(*arrival));
      return;
    }
    auto link = own->port().Connect(party.addresses[0]);
    for (int id = 0; id < 4; ++id) own->Send(*link, id, kLargest);
    party.meet();
    link.reset();
    const std::shared_ptr<void> retained = own->port().RetainMemory();
    const std::span<std::byte> memory = own->port().outbound_memory();
    const std::byte before = memory[kMiB];
    own.reset();
    EXPECT_EQ(memory[kMiB], before);
    party.meet();
  });
}

TEST_P(ConformanceTest, ClosingALinkEndsEachMessageAndLosesNoSlot) {
  Play([](const Party& party) {
    constexpr int kRounds = 10;
    constexpr uint64_t kFinal = 3 * kRounds;
    const auto own = party.Open(party.rank == 0 ? 1 : 0);
    party.meet();
    for (int finals = 0; party.rank == 0 && finals < kParties - 1;) {
      if (RecordingPort::IdOf(*own->AwaitArrival()) == kFinal) ++finals;
    }
    for (uint64_t id = 0; party.rank != 0 && id < kFinal; id += 3) {
      auto link = own->port().Connect(party.addresses[0]);
      for (int i = 0; i < 3; ++i) own->Send(*link, id + i, kMiB);
      if (id % 2 == 0) {
        WL_EXPECT_OK(own->AwaitDone(id));
      }
      link.reset();
      for (int i = 0; i < 3; ++i) own->AwaitDone(id + i).IgnoreError();
    }
    if (party.rank != 0) {
      const auto link = own->port().Connect(party.addresses[0]);
      own->Send(*link, kFinal, kMiB);
      WL_EXPECT_OK(own->AwaitDone(kFinal));
    }
    party.meet();
  });
}

std::vector<std::string> Kinds() {
  if (EnvironmentVariable("OMPI_COMM_WORLD_SIZE").empty()) return {"fake", "tcp", "tls", "shm"};
  return {"mpi"};
}

INSTANTIATE_TEST_SUITE_P(All, ConformanceTest, testing::ValuesIn(Kinds()),
                         [](const auto& kind) { return kind.param; });

}  // namespace
}  // namespace weightlift
