#include "coordinator/transfer/source_peers.h"

#include <algorithm>
#include <utility>

#include "loader/plan/record.h"

namespace weightlift {
namespace {

bool Lends(const Fleet& fleet, const std::string& worker, uint64_t load) {
  const internal::Part* part = fleet.PartOn(worker, load);
  return part != nullptr && !fleet.Find(worker)->state.draining() &&
         part->phase() == internal::Part::COMMITTED && !part->dirty();
}

}  // namespace

LenderChoice ChooseLenders(const Plan& plan, const std::shared_ptr<const Manifest>& manifest,
                           const std::string& fingerprint,
                           std::span<const internal::LoadRecord* const> committed,
                           const Fleet& fleet) {
  LenderChoice best;
  for (const internal::LoadRecord* record : committed) {
    if (fingerprint.empty() || record->fingerprint() != fingerprint) continue;
    LenderChoice choice;
    for (const std::string& worker : record->workers()) {
      choice.lending.add_lends(Lends(fleet, worker, record->id()));
    }
    if (std::ranges::count(choice.lending.lends(), true) == 0) continue;
    *choice.lending.mutable_record() = *record;
    // A record that cannot be planned from costs only the chance to borrow.
    absl::StatusOr<std::optional<Resident>> resident = ResidentOf(manifest, choice.lending);
    if (!resident.ok()) continue;
    choice.resident = *std::move(resident);
    const Supplies supplies(plan, choice.resident);
    for (uint32_t supply = kStorageSupply + 1; supply < supplies.size(); ++supply) {
      choice.lent_bytes += supplies.BytesOf(supply);
    }
    if (choice.lent_bytes > best.lent_bytes) best = std::move(choice);
    if (supplies.BytesOf(kStorageSupply) == 0) break;
  }
  return best;
}

}  // namespace weightlift
