#include "loader/plan/relays.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>
#include <set>

#include "base/testing.h"

namespace weightlift {
namespace {

// The routers of all hosts and of one source peer, which is the last, and what they have sent.
struct Routers {
  Routers(std::vector<uint32_t> its_machines, const internal::Peers& peers)
      : machines(std::move(its_machines)), sent(machines.size() + 1), heard_from(machines.size()) {
    for (uint32_t host = 0; host < machines.size(); ++host) all.emplace_back(machines, host);
    all.emplace_back(machines, std::nullopt);
    for (RelayRouter& router : all) router.Follow(peers);
  }

  // Returns how often each host has got the chunk, and each machine over the network.
  std::pair<std::vector<int>, std::vector<int>> Spread(uint32_t origin, uint32_t copies,
                                                       const std::vector<uint32_t>& takers) {
    const auto machine_of = [&](uint32_t sender) {
      return sender < machines.size() ? machines[sender] : sender;
    };
    all[origin].SetOrigin({origin, machine_of(origin), copies});
    std::vector<int> got(machines.size());
    std::vector<int> crossed(machines.size());
    std::deque<std::pair<uint32_t, std::vector<Hop>>> due = {
        {origin, all[origin].FromOrigin(takers)}};
    for (; !due.empty(); due.pop_front()) {
      const auto& [from, hops] = due.front();
      for (const auto& [to, branch] : hops) {
        ++got[to];
        heard_from[to].insert(from);
        const int over_network = machine_of(from) == machines[to] ? 0 : 1;
        crossed[machines[to]] += over_network;
        sent[from] += over_network;
        if (branch.size > 0) due.emplace_back(to, all[to].FromRelay(takers, branch));
      }
    }
    return {got, crossed};
  }

  std::vector<uint32_t> machines;
  std::deque<RelayRouter> all;
  std::vector<int> sent;
  std::vector<std::set<uint32_t>> heard_from;
};

std::vector<uint32_t> UpTo(uint32_t count) {
  std::vector<uint32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

internal::Peers AllPresent(uint32_t hosts) {
  internal::Peers peers;
  for (uint32_t host = 0; host < hosts; ++host) peers.add_addresses("here");
  return peers;
}

TEST(Relays, GiveEachTakerOneCopyAndEachMachineOneOverTheNetwork) {
  std::mt19937 random(1);
  for (int round = 0; round < Rounds(300); ++round) {
    SCOPED_TRACE(round);
    const uint32_t hosts = 1 + random() % (round % 10 == 0 ? 300 : 12);
    const uint32_t most_machines = 1 + random() % hosts;
    internal::Peers peers;
    std::vector<uint32_t> machines;
    std::vector<uint32_t> takers;
    for (uint32_t host = 0; host < hosts; ++host) {
      machines.push_back(random() % most_machines);
      peers.add_addresses(random() % 8 == 0 ? "" : "here");
      if (round % 2 == 0 && random() % 3 == 0) peers.add_slow_relays(host);
      if (host == 0 || random() % 4 > 0) takers.push_back(host);
    }
    Routers routers(machines, peers);
    for (int chunk = 0; chunk < 3; ++chunk) {
      const uint32_t origin = random() % (hosts + 1);
      const auto [got, crossed] = routers.Spread(origin, 1U << random() % 9, takers);
      for (uint32_t host = 0; host < hosts; ++host) {
        const bool is_due = host != origin && std::ranges::binary_search(takers, host) &&
                            !peers.addresses(static_cast<int>(host)).empty();
        ASSERT_EQ(got[host], is_due ? 1 : 0) << host;
      }
      EXPECT_TRUE(!peers.slow_relays().empty() || std::ranges::max(crossed) <= 1);
    }
  }
}

TEST(Relays, LeaveNoHostBusierThanTheOneHolder) {
  for (const uint32_t hosts : {3, 8, 16, 100}) {
    for (const uint32_t holder : {0U, hosts / 2, hosts}) {
      Routers routers(UpTo(hosts), AllPresent(hosts));
      const int chunks = static_cast<int>(16 * hosts);
      for (int chunk = 0; chunk < chunks; ++chunk) routers.Spread(holder, 1, UpTo(hosts));
      EXPECT_EQ(routers.sent[holder], chunks);
      EXPECT_LE(std::ranges::max(routers.sent), 1.25 * chunks) << hosts << " " << holder;
    }
  }
}

TEST(Relays, KeepAThousandReadersLevelAndFewPeersEach) {
  const uint32_t hosts = kSanitized ? 128 : 1024;
  Routers routers(UpTo(hosts), AllPresent(hosts));
  for (uint32_t origin = 0; origin < hosts; ++origin) routers.Spread(origin, hosts, UpTo(hosts));
  EXPECT_EQ(std::ranges::max(routers.sent), hosts - 1);
  for (const std::set<uint32_t>& senders : routers.heard_from)
    EXPECT_LE(senders.size(), 2 * kMaxFanOut);
}

TEST(Relays, AreNotSlowHostsNorThoseThatCannotBeReached) {
  internal::Peers peers = AllPresent(5);
  peers.add_slow_relays(2);
  Routers routers(UpTo(5), peers);
  routers.all[0].Avoid(3);
  for (int chunk = 0; chunk < 8; ++chunk) routers.Spread(0, 1, UpTo(5));
  EXPECT_EQ(routers.sent[0], 8);
  EXPECT_EQ(routers.sent[2] + routers.sent[3], 0);
}

}  // namespace
}  // namespace weightlift
