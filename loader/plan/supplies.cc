#include "loader/plan/supplies.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "loader/plan/replicas.h"

namespace weightlift {
namespace {

std::vector<uint32_t> HostOfEachDevice(const std::vector<HostShape>& hosts) {
  std::vector<uint32_t> host_of;
  for (uint32_t host = 0; host < hosts.size(); ++host) {
    host_of.insert(host_of.end(), hosts[host].devices, host);
  }
  return host_of;
}

std::vector<uint32_t> Common(const std::vector<uint32_t>& a, const std::vector<uint32_t>& b) {
  std::vector<uint32_t> both;
  std::ranges::set_intersection(a, b, std::back_inserter(both));
  return both;
}

}  // namespace

// A tensor's kind is its cut in the resident load. The last kind is of those that it does not hold.
Supplies::Supplies(const Plan& plan, const std::optional<Resident>& resident)
    : holders_(1), bytes_(1) {
  const uint32_t cuts = resident.has_value() ? resident->sharding.cuts.size() : 0;
  boxes_.emplace_back(cuts);
  std::vector<uint32_t> kind_of_tensor(plan.manifest().tensors().size(), cuts);
  if (resident.has_value()) {
    for (const Target& held : resident->sharding.targets) kind_of_tensor[held.tensor] = held.cut;
  }
  std::vector<uint64_t> uses(cuts + 1);
  for (const Target& target : plan.sharding().targets) {
    const uint32_t kind = kinds_.emplace_back(kind_of_tensor[target.tensor]);
    ++uses[kind];
    if (kind == cuts) bytes_[kStorageSupply] += plan.manifest().tensors()[target.tensor].bytes();
  }
  if (!resident.has_value()) return;

  const std::vector<uint32_t> host_of = HostOfEachDevice(resident->hosts);
  absl::flat_hash_map<uint32_t, uint32_t> supply_of_host;
  const auto supply_of = [&](const std::vector<uint32_t>& lenders) {
    if (lenders.empty()) return kStorageSupply;
    const auto [known, is_new] = supply_of_host.try_emplace(lenders.front(), size());
    if (is_new) {
      holders_.push_back(lenders);
      bytes_.push_back(0);
      boxes_.emplace_back(cuts);
    }
    holders_[known->second] = Common(holders_[known->second], lenders);
    return known->second;
  };
  for (uint32_t kind = 0; kind < cuts; ++kind) {
    if (uses[kind] == 0) continue;
    const Cut& cut = resident->sharding.cuts[kind];
    for (const auto& [shard, devices] : ReplicasOf(cut, {0, host_of.size()})) {
      std::vector<uint32_t> lenders;
      for (const uint32_t device : devices) {
        const uint32_t host = host_of[device];
        if (resident->lends[host] && (lenders.empty() || lenders.back() != host)) {
          lenders.push_back(host);
        }
      }
      const uint32_t supply = supply_of(lenders);
      bytes_[supply] += uses[kind] * cut.BytesOf(shard);
      for (const Fill& fill : shard.fills) boxes_[supply][kind].push_back({fill.from, fill.extent});
    }
  }
}

const std::vector<TensorBox>* Supplies::BoxesOf(uint32_t supply, uint32_t kind) const {
  static const auto* const none = new std::vector<TensorBox>;
  if (kind < boxes_[supply].size()) return &boxes_[supply][kind];
  return supply == kStorageSupply ? nullptr : none;
}

}  // namespace weightlift
