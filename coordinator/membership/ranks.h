// Which worker is each host of a load, and which hosts have none.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/membership/fleet.h"

namespace weightlift {

// One host's position in a load, and the progress of the worker process that holds it.
struct Rank {
  // The worker that holds this rank, or that last held it if the rank is missing.
  std::string worker;
  uint64_t incarnation = 0;
  std::optional<uint32_t> host_index;
  // How many processes held the rank before.
  int predecessors = 0;

  // Why the rank is missing, since when, and why the latest candidate for it was refused.
  absl::Status why_missing;
  absl::Time missing_since;
  std::string refusal;

  internal::Command::ActionCase action = internal::Command::ACTION_NOT_SET;
  absl::Time commanded = absl::InfinitePast();
  // The last sign of progress.
  internal::LoadTaskState::Phase phase = internal::LoadTaskState::PHASE_UNSPECIFIED;
  uint64_t steps = 0;
  absl::Time progressed;
  // Its files have been checked, so it may stage.
  bool cleared = false;
  // What the host measured, once it has staged.
  std::optional<v1::HostReport> staged;
  internal::FileOutcomes file_outcomes;
  // Set only without an exchange.
  internal::StageTimes stage_times;

  bool missing() const { return !why_missing.ok(); }
};

// The ranks of one load, indexed by host.
class Ranks {
 public:
  // The fleet outlives this.
  Ranks(const Fleet& fleet, uint64_t load) : fleet_(&fleet), load_(load) {}

  // Gives a rank to the worker's current incarnation. `host` is size() to add a rank.
  void Give(uint32_t host, const std::string& worker, absl::Time now);

  // Marks a rank missing if its worker has restarted or stays away, and gives it back to one that
  // returns. Returns the error of a load task that has failed.
  absl::Status Watch(uint32_t host, absl::Duration reconnect, absl::Time now);

  uint32_t size() const { return ranks_.size(); }
  Rank& operator[](uint32_t host) { return ranks_[host]; }
  const Rank& operator[](uint32_t host) const { return ranks_[host]; }
  auto begin() { return ranks_.begin(); }
  auto end() { return ranks_.end(); }
  auto begin() const { return ranks_.begin(); }
  auto end() const { return ranks_.end(); }

  uint32_t CountMissing() const;
  // "a replacement for worker w1 (it restarted during the load)". Empty if no rank is missing.
  std::string DescribeMissingRanks() const;

  std::optional<uint32_t> HostOf(const std::string& worker) const;
  // Null unless the very process that was given the rank is connected.
  const Member* WorkerOf(uint32_t host) const;
  // The host's load task as last reported, also by a worker that is away. Null if it has none.
  const internal::LoadTaskState* LoadTaskOf(uint32_t host) const;
  internal::LoadTaskState::Phase PhaseOf(uint32_t host) const;
  std::string LabelOf(uint32_t host) const { return fleet_->LabelOf(ranks_[host].worker); }

 private:
  const Fleet* fleet_;
  uint64_t load_;
  std::vector<Rank> ranks_;
  std::map<std::string, uint32_t> hosts_;  // By worker.
};

}  // namespace weightlift
