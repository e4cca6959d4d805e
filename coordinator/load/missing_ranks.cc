#include "coordinator/load/missing_ranks.h"

#include <optional>
#include <ranges>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "coordinator/load/requests.h"
#include "coordinator/membership/host_choice.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

// Checking a candidate takes a walk over the fleet.
constexpr int kMostTriesAtOnce = 8;
constexpr absl::Duration kRetryInterval = absl::Milliseconds(500);
// A load that kills its worker, as by running it out of memory, must not go on for ever.
constexpr int kMostReplacements = 5;

// What a replacement must match: the host index, whether the devices are GPUs, and their number.
using Profile = std::tuple<std::optional<uint32_t>, bool, uint32_t>;

Profile ProfileOf(const internal::WorkerState& state) {
  return {state.has_host_index() ? std::optional(state.host_index()) : std::nullopt,
          state.devices(0).cuda(), state.devices_size()};
}

absl::Status CheckCandidate(const Load& load, uint32_t host, const internal::WorkerState& candidate,
                            const Fleet& fleet, absl::FunctionRef<PoolBytes()> reserved) {
  const std::string label = fleet.LabelOf(candidate.id());
  const internal::LoadRecord::Host& shape = load.record().hosts(static_cast<int>(host));
  if (candidate.devices(0).cuda() != shape.cuda() ||
      std::cmp_not_equal(candidate.devices_size(), shape.devices())) {
    return absl::FailedPreconditionError(absl::StrCat(
        label, " does not have ", Count(shape.devices(), shape.cuda() ? "GPU" : "CPU device")));
  }
  for (const internal::Device& device : candidate.devices()) {
    WL_RETURN_IF_ERROR(Annotate(FromError(device.error()), label));
  }
  std::vector<std::string> workers = {candidate.id()};
  for (const Rank& rank : load.ranks()) {
    if (!rank.missing()) workers.push_back(rank.worker);
  }
  WL_RETURN_IF_ERROR(CheckGpusDistinct(workers, fleet));
  v1::Report plan;
  *plan.add_hosts() = load.report().hosts(static_cast<int>(host));
  plan.mutable_hosts(0)->set_worker_id(candidate.id());
  return CheckFit(plan, fleet, {.reserved = reserved()});
}

absl::Status CheckDeadline(const Load& load, uint32_t host, absl::Time now) {
  const Rank& rank = load.ranks()[host];
  const absl::Duration wait = WaitOf(load.request());
  if (!rank.missing() || now - rank.missing_since < wait) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrCat(rank.why_missing.message(), ", and no worker has replaced it within ",
                   absl::FormatDuration(wait), rank.refusal.empty() ? "" : ": ", rank.refusal));
}

}  // namespace

void MissingRanks::Fill(Load& load, const Fleet& fleet, absl::FunctionRef<PoolBytes()> reserved,
                        absl::Time now) {
  const Ranks& ranks = load.ranks();
  if (ranks.CountMissing() == 0) return;
  std::erase_if(refused_, [&](const auto& entry) { return now >= entry.second; });
  // A worker that was evicted counts again once it has dropped its load task.
  const auto is_free = [&](const Member* member) {
    return member->connected() && !member->state.draining() &&
           member->LoadTaskOf(load.record().id()) == nullptr &&
           !refused_.contains(member->state.id());
  };
  std::map<Profile, std::vector<const Member*>> spares;  // The first in order is last.
  if (load.request().workers().empty()) {
    const std::vector<const Member*> members = InOrder(fleet);
    for (const Member* member : std::views::reverse(members)) {
      if (!is_free(member) || ranks.HostOf(member->state.id()).has_value()) continue;
      spares[ProfileOf(member->state)].push_back(member);
    }
  }

  int tries = 0;
  for (uint32_t host = 0; host < ranks.size() && load.can_replace_ranks(); ++host) {
    const Rank& rank = ranks[host];
    if (!rank.missing()) continue;
    if (rank.predecessors >= kMostReplacements) {
      return load.Release(
          absl::AbortedError(absl::StrCat(ranks.LabelOf(host), ": ", rank.why_missing.message(),
                                          ", after ", kMostReplacements, " replacements")),
          now);
    }
    const Member* candidate = fleet.Find(rank.worker);
    if (!is_free(candidate)) {
      const internal::LoadRecord::Host& shape = load.record().hosts(static_cast<int>(host));
      std::vector<const Member*>& alike = spares[{rank.host_index, shape.cuda(), shape.devices()}];
      candidate = alike.empty() ? nullptr : alike.back();
      if (candidate != nullptr) alike.pop_back();
    }
    if (candidate != nullptr) {
      if (++tries > kMostTriesAtOnce) return;
      const absl::Status verdict = CheckCandidate(load, host, candidate->state, fleet, reserved);
      if (verdict.ok()) {
        load.ReplaceRank(host, candidate->state.id(), now);
      } else {
        refused_[candidate->state.id()] = now + kRetryInterval;
        load.NoteRefusal(host, std::string(verdict.message()));
      }
    }
    if (const absl::Status hope = CheckDeadline(load, host, now); !hope.ok()) {
      load.Release(Annotate(hope, ranks.LabelOf(host)), now);
    }
  }
}

}  // namespace weightlift
