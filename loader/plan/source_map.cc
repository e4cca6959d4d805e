#include "loader/plan/source_map.h"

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

bool SamePlace(const Piece& a, const Piece& b) {
  return a.file == b.file && a.offset == b.offset && a.origin == b.origin;
}

// Whether the resident tensor `held` can give `target`, bit for bit.
bool CanServe(const Plan& plan, uint32_t target, const Resident& resident, const Target& held) {
  const StoredTensor& wanted = plan.TensorOf(target);
  const StoredTensor& has = held.In(plan.manifest());
  const Cast cast = CastBetween(has.dtype, resident.sharding.shard_specs[held.spec].dtype);
  if (resident.overflowed && !cast.none()) return false;
  return CanRebuild(cast, plan.CastOf(target)) && wanted.shape == has.shape &&
         std::ranges::equal(wanted.pieces, has.pieces, SamePlace);
}

}  // namespace

// A tensor's kind is its shard spec in the resident load. One more kind is for the tensors that the
// resident load cannot serve.
SourceMap::SourceMap(const Plan& plan, const std::optional<Resident>& resident)
    : holders_(1), bytes_(1) {
  const uint32_t shard_specs = resident.has_value() ? resident->sharding.shard_specs.size() : 0;
  boxes_.emplace_back(shard_specs);
  std::vector<const Target*> held_by_tensor(plan.manifest().tensors().size());
  if (resident.has_value()) {
    for (const Target& held : resident->sharding.targets) held_by_tensor[held.tensor] = &held;
  }
  std::vector<uint64_t> bits(shard_specs);  // Of one stored element of each tensor of the kind.
  for (uint32_t target = 0; target < plan.sharding().targets.size(); ++target) {
    const Target* held = held_by_tensor[plan.sharding().targets[target].tensor];
    if (resident.has_value() && held != nullptr && CanServe(plan, target, *resident, *held)) {
      bits[kinds_.emplace_back(held->spec)] += DTypeBits(plan.TensorOf(target).dtype);
    } else {
      kinds_.push_back(shard_specs);
      bytes_[kStorageSource] += plan.TensorOf(target).bytes();
    }
  }
  if (!resident.has_value()) return;

  const std::vector<uint32_t> host_of = HostOfEachDevice(resident->hosts);
  absl::flat_hash_map<uint32_t, uint32_t> source_id_of_host;
  const auto source_id_of = [&](const std::vector<uint32_t>& source_peers) {
    if (source_peers.empty()) return kStorageSource;
    const auto [known, is_new] = source_id_of_host.try_emplace(source_peers.front(), size());
    if (is_new) {
      holders_.push_back(source_peers);
      bytes_.push_back(0);
      boxes_.emplace_back(shard_specs);
    }
    holders_[known->second] = Common(holders_[known->second], source_peers);
    return known->second;
  };
  for (uint32_t kind = 0; kind < shard_specs; ++kind) {
    if (bits[kind] == 0) continue;
    const ShardSpec& spec = resident->sharding.shard_specs[kind];
    for (const auto& [fill, shape, devices] : ReplicasOf(spec, {0, host_of.size()})) {
      std::vector<uint32_t> source_peers;
      for (const uint32_t device : devices) {
        const uint32_t host = host_of[device];
        if (resident->serves[host] && (source_peers.empty() || source_peers.back() != host)) {
          source_peers.push_back(host);
        }
      }
      const uint32_t source_id = source_id_of(source_peers);
      bytes_[source_id] += bits[kind] * ElementCount(fill.extent) / 8;
      boxes_[source_id][kind].push_back({fill.from, fill.extent});
    }
  }
}

const std::vector<TensorBox>* SourceMap::BoxesOf(uint32_t source_id, uint32_t kind) const {
  static const auto* const none = new std::vector<TensorBox>;
  if (kind < boxes_[source_id].size()) return &boxes_[source_id][kind];
  return source_id == kStorageSource ? nullptr : none;
}

}  // namespace weightlift
