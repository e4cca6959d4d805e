#include "coordinator/load/recovery.h"

namespace weightlift {

using internal::Part;

bool WasCommitted(const Part& part) {
  return part.phase() == Part::COMMITTED || part.phase() == Part::RETIRED;
}

void Recover(LoadEntry& entry, const Fleet& fleet, const Timeouts& timeouts, absl::Time now) {
  Load& load = entry.load;
  if (entry.doubtful) {
    if (now - load.phase_since() < timeouts.late) return;
    // Its record has been asked for.
    for (const auto& [id, member] : fleet.members()) {
      const Part* part = member.connected() ? member.PartOf(entry.id()) : nullptr;
      if (part != nullptr && WasCommitted(*part)) return;
    }
  }
  bool unheard = false;
  bool unstaged = false;
  bool committed = false;
  bool dropped = false;
  for (const std::string& worker : load.record().workers()) {
    unheard = unheard || fleet.FindConnected(worker) == nullptr;
    const Part* part = fleet.PartOn(worker, load.record().id());
    if (part == nullptr) continue;
    unstaged = unstaged || part->phase() < Part::STAGED || part->phase() == Part::FAILED;
    committed = committed || WasCommitted(*part);
    dropped = dropped || part->phase() >= Part::DROPPING;
  }
  if (committed) return dropped ? load.Release(absl::OkStatus(), now) : load.Commit(now);
  // A host that is still away may be the one that had committed.
  if (unheard && !unstaged && !dropped && now - load.phase_since() < timeouts.stall) return;
  load.Release(absl::UnavailableError("the coordinator restarted during the load; repeat it"), now);
}

}  // namespace weightlift
