#include "coordinator/membership/ranks.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/plan/spec.h"

namespace weightlift {

using internal::LoadTaskState;

void Ranks::Give(uint32_t host, const std::string& worker, absl::Time now) {
  Rank rank{.worker = worker, .progressed = now};
  if (const Member* member = fleet_->Find(worker); member != nullptr) {
    rank.incarnation = member->state.incarnation();
    if (member->state.has_host_index()) rank.host_index = member->state.host_index();
  }
  if (host == size()) {
    ranks_.emplace_back();
  } else {
    rank.predecessors = ranks_[host].predecessors + 1;
    hosts_.erase(ranks_[host].worker);
  }
  hosts_[worker] = host;
  ranks_[host] = std::move(rank);
}

absl::Status Ranks::Watch(uint32_t host, absl::Duration reconnect, absl::Time now) {
  Rank& rank = ranks_[host];
  const Member& member = *fleet_->Find(rank.worker);
  const bool restarted = member.state.incarnation() != rank.incarnation;
  if (const LoadTaskState* load_task = member.LoadTaskOf(load_);
      load_task != nullptr && !restarted) {
    WL_RETURN_IF_ERROR(FromError(load_task->error()));
    if (load_task->phase() >= LoadTaskState::FAILED)
      return absl::AbortedError("it dropped its load task");
    if (load_task->phase() != rank.phase || load_task->steps() != rank.steps) rank.progressed = now;
    rank.phase = load_task->phase();
    rank.steps = load_task->steps();
  }
  if (restarted || member.LostFor(now) > reconnect) {
    if (!rank.missing()) rank.missing_since = now;
    rank.why_missing = absl::AbortedError(restarted ? "it restarted during the load"
                                                    : "its connection was lost during the load");
  } else if (rank.missing() && member.connected()) {
    rank.why_missing = absl::OkStatus();
    rank.refusal.clear();
    rank.progressed = now;
  }
  return absl::OkStatus();
}

uint32_t Ranks::CountMissing() const { return std::ranges::count_if(ranks_, &Rank::missing); }

std::string Ranks::DescribeMissingRanks() const {
  std::vector<std::string> missing_ranks;
  for (const Rank& rank : ranks_) {
    if (!rank.missing()) continue;
    missing_ranks.push_back(absl::StrCat(fleet_->LabelOf(rank.worker), " (",
                                         rank.why_missing.message(),
                                         rank.refusal.empty() ? "" : "; ", rank.refusal, ")"));
  }
  return missing_ranks.empty() ? "" : absl::StrCat("a replacement for ", ListSome(missing_ranks));
}

std::optional<uint32_t> Ranks::HostOf(const std::string& worker) const {
  const auto found = hosts_.find(worker);
  return found == hosts_.end() ? std::nullopt : std::optional(found->second);
}

const Member* Ranks::WorkerOf(uint32_t host) const {
  const Member* member = fleet_->FindConnected(ranks_[host].worker);
  return member != nullptr && member->state.incarnation() == ranks_[host].incarnation ? member
                                                                                      : nullptr;
}

const LoadTaskState* Ranks::LoadTaskOf(uint32_t host) const {
  const Member* member = fleet_->Find(ranks_[host].worker);
  return member == nullptr ? nullptr : member->LoadTaskOf(load_);
}

LoadTaskState::Phase Ranks::PhaseOf(uint32_t host) const {
  const LoadTaskState* load_task = LoadTaskOf(host);
  return load_task == nullptr ? LoadTaskState::PHASE_UNSPECIFIED : load_task->phase();
}

}  // namespace weightlift
