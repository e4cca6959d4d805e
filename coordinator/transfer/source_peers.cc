#include "coordinator/transfer/source_peers.h"

#include <algorithm>
#include <utility>

#include "loader/plan/record.h"

namespace weightlift {
namespace {

bool Serves(const Fleet& fleet, const std::string& worker, uint64_t load) {
  const internal::LoadTaskState* load_task = fleet.LoadTaskOn(worker, load);
  return load_task != nullptr && !fleet.Find(worker)->state.draining() &&
         load_task->phase() == internal::LoadTaskState::COMMITTED && !load_task->dirty();
}

}  // namespace

SourcePeerChoice ChooseSourcePeers(const Plan& plan,
                                   const std::shared_ptr<const Manifest>& manifest,
                                   const std::string& fingerprint,
                                   std::span<const internal::LoadRecord* const> committed,
                                   const Fleet& fleet) {
  SourcePeerChoice best;
  for (const internal::LoadRecord* record : committed) {
    if (fingerprint.empty() || record->fingerprint() != fingerprint) continue;
    SourcePeerChoice choice;
    for (const std::string& worker : record->workers()) {
      choice.resident_source.add_serves(Serves(fleet, worker, record->id()));
    }
    if (std::ranges::count(choice.resident_source.serves(), true) == 0) continue;
    *choice.resident_source.mutable_record() = *record;
    // A record that cannot be planned from costs only the chance to use its weights.
    absl::StatusOr<std::optional<Resident>> resident = ResidentOf(manifest, choice.resident_source);
    if (!resident.ok()) continue;
    choice.resident = *std::move(resident);
    const SourceMap source_map(plan, choice.resident);
    for (uint32_t source_id = kStorageSource + 1; source_id < source_map.size(); ++source_id) {
      choice.peer_bytes += source_map.BytesOf(source_id);
    }
    if (choice.peer_bytes > best.peer_bytes) best = std::move(choice);
    if (source_map.BytesOf(kStorageSource) == 0) break;
  }
  return best;
}

}  // namespace weightlift
