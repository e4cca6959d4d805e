#include "coordinator/load/scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "coordinator/load/model_view.h"
#include "coordinator/load/recovery.h"
#include "coordinator/load/requests.h"
#include "coordinator/membership/host_choice.h"

namespace weightlift {
namespace {

using Phase = Load::Phase;

bool ShareRequest(const LoadEntry& a, const LoadEntry& b) {
  return std::ranges::any_of(a.request_ids,
                             [&](const std::string& id) { return b.request_ids.contains(id); });
}

absl::Status CheckMayDisplace(const LoadEntry& entry, const LoadEntry& holder) {
  return CheckMayTakeName(entry.load.request(), entry.load.record().fingerprint(),
                          holder.load.record());
}

}  // namespace

void Scheduler::Decide(LoadEntry& entry, absl::Time now) const {
  if (entry.load.can_replace_ranks()) {
    entry.missing_ranks.Fill(entry.load, fleet_, [this] { return Reserved(); }, now);
  }
  switch (entry.load.phase()) {
    case Phase::kWaiting:
      return Start(entry, now);
    case Phase::kPlanned:
      return Admit(entry, now);
    case Phase::kPrepared:
      return Choose(entry, now);
    case Phase::kChosen:
      return AdmitStaging(entry, now);
    case Phase::kVerified:
      return Stage(entry, now);
    case Phase::kRecovering:
      return Recover(entry, fleet_, timeouts_, now);
    case Phase::kCommitting:
      histories_.Merge(HistoryAtCommit(entry.load.record()));
      return;
    case Phase::kResident:
      return Supersede(entry, now);
    default:
      return;
  }
}

void Scheduler::Start(LoadEntry& entry, absl::Time now) const {
  Load& load = entry.load;
  const v1::LoadRequest& request = load.request();
  HostChoice choice = ChooseHosts(request, fleet_);
  entry.missing = choice.missing;
  if (choice.workers.empty()) {
    const absl::Duration wait = WaitOf(request);
    if (now - load.phase_since() < wait) return;
    return load.Release(
        absl::DeadlineExceededError(
            absl::StrCat("still missing after ", absl::FormatDuration(wait), ": ", choice.missing)),
        now);
  }

  // After a restart, what the hosts already hold must be known and settled first: it may be this
  // very request. A default name may be taken on any worker.
  const auto has_unknown_load = [&](const std::string& worker) {
    const Member* member = fleet_.FindConnected(worker);
    return member != nullptr &&
           std::ranges::any_of(member->state.load_tasks(), [&](const auto& load_task) {
             return registry_.Find(load_task.load()) == nullptr;
           });
  };
  if (request.name_is_default()
          ? std::ranges::any_of(std::views::keys(fleet_.members()), has_unknown_load)
          : std::ranges::any_of(choice.workers, has_unknown_load)) {
    return;
  }
  uint64_t order = absl::ToUnixMicros(now);
  for (const std::shared_ptr<LoadEntry>& other : registry_.Named(entry.name())) {
    if (other.get() == &entry) continue;
    if (other->running()) return;
    if (ShareRequest(entry, *other) && !other->abandoned()) {
      if (IsSameLoad(other->load.request(), request)) entry.same_as = other;
      return load.Release(absl::AlreadyExistsError("the request id belongs to a different load"),
                          now);
    }
    order = std::max(order, other->load.record().order() + 1);
  }
  // Processes that bring their own memory may share a GPU.
  if (absl::Status gpus = CheckGpusDistinct(choice.workers, fleet_);
      !gpus.ok() && load.record().memory() == internal::LoadRecord::BUFFERS) {
    return load.Release(std::move(gpus), now);
  }
  load.Start(choice.workers, histories_.Of(entry.name()), order, now);
  histories_.Merge(HistoryAtStart(load.record()));
}

void Scheduler::Admit(LoadEntry& entry, absl::Time now) const {
  Load& load = entry.load;
  if (entry.name().empty()) return load.Release(absl::OkStatus(), now);
  // Not before the scan, which tells whether two paths lead to the same files.
  if (absl::Status taken = CheckNameIsFree(entry); !taken.ok()) {
    return load.Release(std::move(taken), now);
  }
  const LoadEntries replaced = Replaced(entry);
  absl::Status verdict = CheckUnattached(replaced);
  verdict.Update(CheckFit(load.report(), fleet_, LedgerFor(entry)));
  if (!verdict.ok()) return Refuse(load, std::move(verdict), now);
  std::vector<uint64_t> replaced_ids;
  for (const std::shared_ptr<LoadEntry>& old : replaced) replaced_ids.push_back(old->id());
  load.Admit(replaced_ids, now);
}

void Scheduler::Choose(LoadEntry& entry, absl::Time now) const {
  const LoadEntries replaced = Replaced(entry);
  std::vector<const internal::LoadRecord*> committed;
  for (const auto& [id, other] : std::views::reverse(registry_.all())) {
    if (other->live() && other->load.phase() >= Phase::kCommitting &&
        std::ranges::find(replaced, other) == replaced.end()) {
      committed.push_back(&other->load.record());
    }
  }
  entry.load.Choose(committed, now);
}

void Scheduler::AdmitStaging(LoadEntry& entry, absl::Time now) const {
  Load& load = entry.load;
  if (!load.staging_grew()) return load.Hash(now);
  // What is free on a worker that is away is not known.
  v1::Report present;
  load.ForEachReservation([&](const v1::HostReport& host) {
    if (fleet_.FindConnected(host.worker_id()) != nullptr) *present.add_hosts() = host;
  });
  absl::Status verdict = CheckFit(present, fleet_, LedgerFor(entry));
  verdict.ok() ? load.Hash(now) : Refuse(load, std::move(verdict), now);
}

Ledger Scheduler::LedgerFor(const LoadEntry& entry) const {
  Ledger ledger{.reserved = Reserved(&entry)};
  for (const std::shared_ptr<LoadEntry>& old : Replaced(entry)) {
    for (const std::string& worker : old->load.record().workers()) {
      const internal::LoadTaskState* load_task = fleet_.LoadTaskOn(worker, old->id());
      if (load_task != nullptr) AddHeld(fleet_.Find(worker)->state, *load_task, ledger.replaced);
    }
  }
  return ledger;
}

void Scheduler::Refuse(Load& load, absl::Status verdict, absl::Time now) const {
  // Memory that is being freed still counts, and what is being allocated may count twice. So may
  // a program that has only just let go.
  const bool in_flux =
      std::ranges::any_of(std::views::values(registry_.all()), [](const auto& other) {
        const Phase phase = other->load.phase();
        return phase == Phase::kStaging || phase == Phase::kReleasing;
      });
  const absl::Duration timeout = in_flux ? timeouts_.release : timeouts_.news;
  if (now - load.phase_since() >= timeout) load.Release(std::move(verdict), now);
}

void Scheduler::Stage(LoadEntry& entry, absl::Time now) const {
  Load& load = entry.load;
  const LoadEntries replaced = Replaced(entry);
  if (absl::Status attached = CheckUnattached(replaced); !attached.ok()) {
    return load.Release(std::move(attached), now);
  }
  for (const std::shared_ptr<LoadEntry>& old : replaced) old->load.Release(absl::OkStatus(), now);
  if (load.request().replace() && now - load.phase_since() < timeouts_.stall) {
    for (const std::shared_ptr<LoadEntry>& old : registry_.Named(entry.name())) {
      if (old.get() == &entry) continue;
      for (const std::string& worker : old->load.record().workers()) {
        const internal::LoadTaskState* load_task = fleet_.LoadTaskOn(worker, old->id());
        if (load_task != nullptr && load_task->phase() != internal::LoadTaskState::RETIRED) return;
      }
    }
  }
  load.Stage(now);
}

void Scheduler::Supersede(LoadEntry& entry, absl::Time now) const {
  entry.was_whole = entry.was_whole || IsWhole(entry.load, fleet_);
  // A commit that missed a host is undone, or it would hide the old version on some hosts only. A
  // recovered load may have been whole.
  if (!entry.was_whole && !entry.recovered) {
    return entry.load.Release(
        absl::AbortedError("the commit failed: " + DescribeDefects(entry.load, fleet_)), now);
  }
  for (const std::shared_ptr<LoadEntry>& later : registry_.Named(entry.name())) {
    if (later->load.record().order() <= entry.load.record().order()) continue;
    // A later version that was unloaded counts too: this one was away when the name was dropped.
    // One that took the name by default, while this one was away, does not.
    if (later->unloaded || (later->was_whole && CheckMayDisplace(*later, entry).ok())) {
      return entry.load.Release(absl::OkStatus(), now);
    }
  }
}

LoadEntries Scheduler::Replaced(const LoadEntry& entry) const {
  if (!entry.load.request().replace()) return {};
  LoadEntries replaced = registry_.Named(entry.name());
  std::erase_if(replaced, [&](const auto& other) {
    return other.get() == &entry || !other->live() || !CheckMayDisplace(entry, *other).ok();
  });
  return replaced;
}

absl::Status Scheduler::CheckUnattached(const LoadEntries& replaced) const {
  for (const std::shared_ptr<LoadEntry>& old : replaced) {
    for (const std::string& worker : old->load.record().workers()) {
      const internal::LoadTaskState* load_task = fleet_.LoadTaskOn(worker, old->id());
      if (load_task == nullptr || load_task->clients() == 0) continue;
      return absl::FailedPreconditionError(absl::StrCat(
          "cannot replace version ", old->load.record().version(), " of ", Quote(old->name()),
          ": it is attached by ", Count(load_task->clients(), "program"), " on ",
          fleet_.LabelOf(worker), "; end them, or load without --replace"));
    }
  }
  return absl::OkStatus();
}

absl::Status Scheduler::CheckNameIsFree(const LoadEntry& entry) const {
  for (const std::shared_ptr<LoadEntry>& other : registry_.Named(entry.name())) {
    if (other.get() != &entry && other->live()) WL_RETURN_IF_ERROR(CheckMayDisplace(entry, *other));
  }
  return absl::OkStatus();
}

PoolBytes Scheduler::Reserved(const LoadEntry* except) const {
  PoolBytes reserved;
  for (const auto& [id, entry] : registry_.all()) {
    if (entry.get() == except) continue;
    entry->load.ForEachReservation([&](const v1::HostReport& host) {
      AddPlanned(fleet_.Find(host.worker_id())->state, host, reserved);
    });
  }
  return reserved;
}

}  // namespace weightlift
