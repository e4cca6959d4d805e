// Routes a chunk that several hosts want, so that they pass it on to each other.
//
// A chunk's takers are ordered by machine, alike on every host. A sender divides them into
// branches, and sends one copy to a host of each. That host, the relay, does the same within its
// branch. So each taker gets the chunk once, and each machine gets it over the network once.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "loader/plan/read_assignments.h"
#include "weightlift/internal/exchange.pb.h"

namespace weightlift {

// The most machines that one host sends a chunk to.
inline constexpr uint32_t kMaxFanOut = 32;

// Some of a chunk's takers: `size` of them from index `first` on, going round past the last.
struct Branch {
  uint32_t first = 0;
  uint32_t size = 0;
};

// One copy of a chunk: who gets it, and whom that host passes it on to. The branch is empty, or has
// that host in it.
struct Hop {
  uint32_t host = 0;
  Branch branch;
};

// What the routes of one sender's own chunks depend on.
struct Origin {
  // Its number among the load's hosts and source peers, and that of its machine.
  uint32_t sender = 0;
  uint32_t machine = 0;
  // How many copies of each chunk it can send over the network without being the last to finish.
  uint32_t copies = UINT32_MAX;
};

// By sender: the load's hosts, and then those of the resident load. `machines` is by sender too,
// and numbers the machines from 0 as they first appear.
std::vector<Origin> PlanOrigins(const ExchangePlan& plan, const ReadAssignments& read_assignments,
                                std::span<const uint32_t> machines);

// One sender's choice of hops. Relays take turns, so that they all send about as much. Thread-safe.
class RelayRouter {
 public:
  // `machines` is by host of the load. `host` is this sender, unless it is a source peer. All hosts
  // are absent at first.
  RelayRouter(std::vector<uint32_t> machines, std::optional<uint32_t> host);

  void SetOrigin(const Origin& origin);
  void Follow(const internal::Peers& peers);
  // Routes nothing through this host, until the next Follow.
  void Avoid(uint32_t host);

  // For a chunk that this sender has read. `takers` are all hosts that want it, in rising order.
  std::vector<Hop> FromOrigin(std::vector<uint32_t> takers);
  // For a chunk that came with this branch.
  std::vector<Hop> FromRelay(std::vector<uint32_t> takers, Branch branch);

 private:
  // What may be asked of a host.
  enum class Role : uint8_t { kAbsent, kTaker, kRelay };
  // A branch's takers on one machine, as offsets into the branch.
  using Group = Range;

  void Sort(std::vector<uint32_t>& takers) const;
  std::vector<Hop> Route(std::span<const uint32_t> takers, Branch branch, uint32_t copies);
  // Without a `turn`, the relay is on the first machine that has one.
  void AddBranch(std::span<const uint32_t> takers, uint32_t first, std::span<const Group> groups,
                 std::optional<uint64_t> turn, std::vector<Hop>& hops) const;

  const std::vector<uint32_t> machines_;
  const std::optional<uint32_t> host_;

  std::mutex mutex_;
  Origin origin_;
  std::vector<Role> roles_;
  // How many chunks it has routed, by the first host of their branch.
  absl::flat_hash_map<uint32_t, uint64_t> turns_;
};

}  // namespace weightlift
