#include "loader/plan/relays.h"

#include <algorithm>
#include <utility>

namespace weightlift {
namespace {

// A sender may be this much busier than the busiest taker before relays are worth their copy.
constexpr double kTolerance = 1.1;
// Among more relays than it has links, a sender stays with each for so many chunks.
constexpr uint64_t kChunksPerTurn = 8;

}  // namespace

std::vector<Origin> PlanOrigins(const ExchangePlan& plan, const ReadAssignments& read_assignments,
                                std::span<const uint32_t> machines) {
  const size_t hosts = plan.plan().hosts().size();
  std::vector<uint64_t> wanted(machines.size());
  std::vector<uint64_t> offered(machines.size());
  for (uint32_t host = 0; host < hosts; ++host) {
    wanted[machines[host]] += read_assignments.traffic[host].wanted_bytes;
  }
  uint64_t total = 0;
  for (const ReadAssignment& one : read_assignments.read_assignments) {
    total += one.bytes;
    if (one.for_itself) continue;
    offered[machines[(one.source_id == kStorageSource ? 0 : hosts) + one.sender]] += one.bytes;
  }
  const double limit = kTolerance * static_cast<double>(std::min(total, std::ranges::max(wanted)));
  const uint64_t most_offered = std::max<uint64_t>(std::ranges::max(offered), 1);
  std::vector<Origin> origins;
  for (const uint32_t machine : machines) {
    // A machine with nothing to send may come to stand in for the busiest.
    const uint64_t bytes = offered[machine] > 0 ? offered[machine] : most_offered;
    const double copies = std::clamp<double>(limit / static_cast<double>(bytes), 1, UINT32_MAX);
    origins.push_back(
        {static_cast<uint32_t>(origins.size()), machine, static_cast<uint32_t>(copies)});
  }
  return origins;
}

RelayRouter::RelayRouter(std::vector<uint32_t> machines, std::optional<uint32_t> host)
    : machines_(std::move(machines)),
      host_(host),
      origin_{.sender = host.value_or(0),
              .machine = host.has_value() ? machines_[*host] : UINT32_MAX},
      roles_(machines_.size(), Role::kAbsent) {}

void RelayRouter::SetOrigin(const Origin& origin) {
  const std::scoped_lock lock(mutex_);
  origin_ = origin;
}

void RelayRouter::Follow(const internal::Peers& peers) {
  std::vector<Role> roles;
  for (const std::string& address : peers.addresses())
    roles.push_back(address.empty() ? Role::kAbsent : Role::kRelay);
  roles.resize(machines_.size(), Role::kAbsent);
  for (const uint32_t host : peers.slow_relays()) {
    if (host < roles.size()) roles[host] = std::min(roles[host], Role::kTaker);
  }
  const std::scoped_lock lock(mutex_);
  roles_ = std::move(roles);
}

void RelayRouter::Avoid(uint32_t host) {
  const std::scoped_lock lock(mutex_);
  roles_[host] = std::min(roles_[host], Role::kTaker);
}

void RelayRouter::Sort(std::vector<uint32_t>& takers) const {
  const auto machine_of = [&](uint32_t host) { return machines_[host]; };
  if (!std::ranges::is_sorted(takers, {}, machine_of))
    std::ranges::stable_sort(takers, {}, machine_of);
}

std::vector<Hop> RelayRouter::FromOrigin(std::vector<uint32_t> takers) {
  Sort(takers);
  const std::scoped_lock lock(mutex_);
  // From the next machine on, so that no two senders have the same branches.
  const auto next = std::ranges::upper_bound(takers, origin_.machine, {},
                                             [&](uint32_t host) { return machines_[host]; });
  const Branch all{static_cast<uint32_t>((next - takers.begin()) % takers.size()),
                   static_cast<uint32_t>(takers.size())};
  return Route(takers, all, origin_.copies);
}

std::vector<Hop> RelayRouter::FromRelay(std::vector<uint32_t> takers, Branch branch) {
  if (branch.size > takers.size() || branch.first >= takers.size()) return {};
  Sort(takers);
  const std::scoped_lock lock(mutex_);
  return Route(takers, branch, kMaxFanOut);
}

std::vector<Hop> RelayRouter::Route(std::span<const uint32_t> takers, Branch branch,
                                    uint32_t copies) {
  std::vector<Hop> hops;
  // The other machines, before this one and after it. No branch may reach across this one.
  std::vector<std::vector<Group>> sides(1);
  size_t others = 0;
  uint32_t last_machine = 0;
  for (uint32_t at = 0; at < branch.size; ++at) {
    const uint32_t host = takers[(branch.first + at) % takers.size()];
    if (machines_[host] == origin_.machine) {
      if (host != host_ && roles_[host] != Role::kAbsent) hops.push_back({host});
      if (!sides.back().empty()) sides.emplace_back();
    } else if (roles_[host] != Role::kAbsent) {
      if (std::exchange(last_machine, machines_[host]) != machines_[host] || sides.back().empty()) {
        sides.back().push_back({.begin = at});
        ++others;
      }
      sides.back().back().end = at + 1;
    }
  }
  // Where most machines are origins, their different branches already spread the work. Each can
  // then keep to the same relays, and no host hears from all others.
  std::optional<uint64_t> turn;
  if (!host_.has_value() || copies <= kMaxFanOut || copies < others / 2) {
    turn = turns_[takers[branch.first]]++ / (others > size_t{2} * kMaxFanOut ? kChunksPerTurn : 1);
  }
  for (const std::span<const Group> side : sides) {
    if (side.empty()) continue;
    const size_t count =
        std::clamp<size_t>(std::min(copies, kMaxFanOut) * side.size() / others, 1, side.size());
    for (size_t i = 0; i < count; ++i) {
      const size_t begin = side.size() * i / count;
      AddBranch(takers, branch.first, side.subspan(begin, side.size() * (i + 1) / count - begin),
                turn, hops);
    }
  }
  return hops;
}

void RelayRouter::AddBranch(std::span<const uint32_t> takers, uint32_t first,
                            std::span<const Group> groups, std::optional<uint64_t> turn,
                            std::vector<Hop>& hops) const {
  const auto host_at = [&](uint64_t at) { return takers[(first + at) % takers.size()]; };
  const Range whole{groups.front().begin, groups.back().end};
  const uint64_t start = turn.has_value() ? origin_.sender + *turn : 0;
  for (size_t i = 0; i < groups.size() && whole.size() > 1; ++i) {
    const Group& group = groups[(start + i) % groups.size()];
    for (uint64_t j = 0; j < group.size(); ++j) {
      const uint32_t host = host_at(group.begin + (origin_.sender + j) % group.size());
      if (roles_[host] != Role::kRelay) continue;
      hops.push_back({host,
                      {static_cast<uint32_t>((first + whole.begin) % takers.size()),
                       static_cast<uint32_t>(whole.size())}});
      return;
    }
  }
  for (uint64_t at = whole.begin; at < whole.end; ++at) {
    if (roles_[host_at(at)] != Role::kAbsent) hops.push_back({host_at(at)});
  }
}

}  // namespace weightlift
