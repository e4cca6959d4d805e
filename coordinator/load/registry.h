// The loads that a coordinator knows of.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "coordinator/load/load.h"
#include "coordinator/load/missing_ranks.h"
#include "coordinator/membership/fleet.h"

namespace weightlift {

// A load, and what relates it to requests and to other loads.
struct LoadEntry {
  Load load;
  // The ids of its request, and of those that joined it.
  std::set<std::string> request_ids;
  // It was found on the workers, not requested from this coordinator.
  bool recovered = false;
  // Recovered from a record whose workers may since have been replaced: see recovery.h.
  bool doubtful = false;
  MissingRanks missing_ranks;
  // While the load waits: the hosts that are missing.
  std::string missing;
  // It has been ready at some time.
  bool was_whole = false;
  // A client has unloaded it.
  bool unloaded = false;
  // When it was requested, on the scale of LoadRecord.order.
  uint64_t requested = 0;
  // Set if it turned out, once the workers were back, to repeat a request from before a restart.
  std::shared_ptr<const LoadEntry> same_as;

  // A dry run has no name.
  const std::string& name() const { return load.request().name(); }
  uint64_t id() const { return load.record().id(); }
  bool running() const { return load.phase() < Load::Phase::kResident; }
  bool live() const { return load.phase() < Load::Phase::kReleasing; }
  // A restart ended it, so a repeat of its request starts a new load.
  bool abandoned() const { return recovered && absl::IsUnavailable(load.outcome()); }
};

using LoadEntries = std::vector<std::shared_ptr<LoadEntry>>;

// The table of loads by id: those that run, are resident, or have ended lately.
class Registry {
 public:
  void Add(std::shared_ptr<LoadEntry> entry);
  void Remove(uint64_t id) { entries_.erase(id); }

  const std::map<uint64_t, std::shared_ptr<LoadEntry>>& all() const { return entries_; }
  // Null if there is none.
  LoadEntry* Find(uint64_t id) const;
  // The loads of this name, the latest first.
  LoadEntries Named(const std::string& name) const;

  // Forgets the oldest loads that have ended and are gone from all workers.
  void Prune(const Fleet& fleet);

 private:
  std::map<uint64_t, std::shared_ptr<LoadEntry>> entries_;
};

// Whether any connected worker has a task of this load.
bool IsHeld(const Load& load, const Fleet& fleet);

}  // namespace weightlift
