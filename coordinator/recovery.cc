#include "coordinator/recovery.h"

namespace weightlift {

void Recover(Load& load, const Fleet& fleet, const Timeouts& timeouts, absl::Time now) {
  using internal::Part;
  bool unheard = false;
  bool unstaged = false;
  bool committed = false;
  bool dropped = false;
  for (const std::string& worker : load.record().workers()) {
    unheard = unheard || fleet.FindConnected(worker) == nullptr;
    const Part* part = fleet.PartOn(worker, load.record().id());
    if (part == nullptr) continue;
    unstaged = unstaged || part->phase() < Part::STAGED || part->phase() == Part::FAILED;
    // Only a part that was committed can have had programs attached.
    committed = committed || part->phase() == Part::COMMITTED || part->phase() == Part::RETIRED;
    dropped = dropped || part->phase() >= Part::DROPPING;
  }
  if (committed) return dropped ? load.Release(absl::OkStatus(), now) : load.Commit(now);
  // A host that is still away may be the one that had committed.
  if (unheard && !unstaged && !dropped && now - load.phase_since() < timeouts.stall) return;
  load.Release(absl::UnavailableError("the coordinator restarted during the load; repeat it"), now);
}

}  // namespace weightlift
