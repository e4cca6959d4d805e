#include "coordinator/load/recovery.h"

namespace weightlift {

using internal::LoadTaskState;

bool WasCommitted(const LoadTaskState& load_task) {
  return load_task.phase() == LoadTaskState::COMMITTED ||
         load_task.phase() == LoadTaskState::RETIRED;
}

void Recover(LoadEntry& entry, const Fleet& fleet, const Timeouts& timeouts, absl::Time now) {
  Load& load = entry.load;
  if (entry.doubtful) {
    if (now - load.phase_since() < timeouts.late) return;
    // Wait for the record of a committed task, which Orphans has asked for.
    for (const auto& [id, member] : fleet.members()) {
      const LoadTaskState* load_task = member.connected() ? member.LoadTaskOf(entry.id()) : nullptr;
      if (load_task != nullptr && WasCommitted(*load_task)) return;
    }
  }
  bool unheard = false;
  bool unstaged = false;
  bool committed = false;
  bool dropped = false;
  for (const std::string& worker : load.record().workers()) {
    unheard = unheard || fleet.FindConnected(worker) == nullptr;
    const LoadTaskState* load_task = fleet.LoadTaskOn(worker, load.record().id());
    if (load_task == nullptr) continue;
    unstaged = unstaged || load_task->phase() < LoadTaskState::STAGED ||
               load_task->phase() == LoadTaskState::FAILED;
    committed = committed || WasCommitted(*load_task);
    dropped = dropped || load_task->phase() >= LoadTaskState::DROPPING;
  }
  if (committed) return dropped ? load.Release(absl::OkStatus(), now) : load.Commit(now);
  // A host that is still away may be the one that had committed.
  if (unheard && !unstaged && !dropped && now - load.phase_since() < timeouts.stall) return;
  load.Release(absl::UnavailableError("the coordinator restarted during the load; repeat it"), now);
}

}  // namespace weightlift
