#include <algorithm>
#include <utility>

#include "base/status.h"
#include "coordinator/load/load.h"
#include "coordinator/transfer/source_selector.h"
#include "coordinator/transfer/transfer_scheduler.h"

namespace weightlift {

using internal::Command;
using internal::LoadTaskState;

void Load::Advance(absl::Time now) {
  if (const absl::Duration pause = now - std::exchange(advanced_, now); pause > kLongPause) {
    for (Rank& rank : ranks_) rank.progressed = std::min(rank.progressed + pause, now);
  }
  WatchHosts(now);
  if (tracer_ != nullptr && phase_ <= Phase::kStaging) tracer_->WatchClocks();
  if (transfer_scheduler_ != nullptr) {
    if (absl::Status status = transfer_scheduler_->Advance(now); !status.ok())
      Release(std::move(status), now);
  }

  bool all_done = true;
  bool all_read = phase_ == Phase::kStaging;
  for (uint32_t host = 0; host < ranks_.size(); ++host) {
    all_read = all_read && ranks_[host].phase > LoadTaskState::READING && !ranks_[host].missing();
    const Step step = StepOf(host, now);
    all_done = all_done && step == Step::kNothing;
    if (step > Step::kWait) Remind(host, step, now);
  }
  if (all_read && report_.seconds() == 0) {
    report_.set_seconds(absl::ToDoubleSeconds(now - started_));
  }
  const absl::Duration waited = now - phase_since_;
  if (all_done || (phase_ == Phase::kReleasing && waited > timeouts_.release) ||
      (phase_ == Phase::kCommitting && waited > timeouts_.stall)) {
    FinishPhase(now);
  }
}

void Load::FinishPhase(absl::Time now) {
  switch (phase_) {
    case Phase::kPreparing:
      return Enter(Phase::kPrepared, now);
    case Phase::kHashing:
      source_selector_->proofs().Close();
      return Enter(Phase::kVerified, now);
    case Phase::kStaging:
      if (transfer_scheduler_ != nullptr && !transfer_scheduler_->IsFinal()) return;
      // Before the commit, which ends the peer transfers.
      if (tracer_ == nullptr || tracer_->Gather(TraceSources(), now)) Commit(now);
      return;
    case Phase::kCommitting:
      return Enter(Phase::kResident, now);
    case Phase::kReleasing:
      return Enter(Phase::kEnded, now);
    default:
      return;
  }
}

std::vector<Tracer::Source> Load::TraceSources() const {
  std::vector<Tracer::Source> sources;
  for (const Rank& rank : ranks_) sources.push_back({.worker = rank.worker});
  if (transfer_scheduler_ == nullptr) return sources;
  for (std::string& worker : transfer_scheduler_->SourcePeers()) {
    sources.push_back({.worker = std::move(worker), .source_peer = true});
  }
  return sources;
}

void Load::WatchHosts(absl::Time now) {
  for (uint32_t host = 0; host < ranks_.size() && phase_ < Phase::kRecovering; ++host) {
    Fail(host, ranks_.Watch(host, timeouts_.reconnect, now), now);
    if (!can_replace_ranks()) Fail(host, ranks_[host].why_missing, now);
  }
  if (can_replace_ranks() && ranks_.CountMissing() == ranks_.size())
    Fail(0, ranks_[0].why_missing, now);
  if (phase_ == Phase::kHashing) {
    const auto at_hand = [&](uint32_t host) {
      return !ranks_[host].missing() && source_selector_->proofs().ViewOf(host) != nullptr;
    };
    bool expected = false;
    for (uint32_t host = 0; host < ranks_.size(); ++host) expected = expected || !at_hand(host);
    source_selector_->proofs().RequestReferenceHashes(at_hand, expected);
  }
  for (uint32_t host = 0; host < ranks_.size() && phase_ < Phase::kRecovering; ++host) {
    Fail(host, CheckHost(host, now), now);
  }
}

absl::Status Load::CheckHost(uint32_t host, absl::Time now) {
  Rank& rank = ranks_[host];
  if (phase_ >= Phase::kHashing && !rank.cleared && !rank.missing() &&
      source_selector_->proofs().IsSettled(host)) {
    WL_RETURN_IF_ERROR(source_selector_->CheckHost(host));
    rank.cleared = true;
  }
  // In an exchange a host may be waiting for another, and the transfer scheduler knows for which.
  if (exchanging()) return absl::OkStatus();
  const Step step = StepOf(host, now);
  if (step <= Step::kWait) rank.progressed = now;
  if (now - rank.progressed <= timeouts_.stall) return absl::OkStatus();
  return StalledError(timeouts_.stall, step == Step::kStage ? "loading" : "checking files");
}

Load::Step Load::StepOf(uint32_t host, absl::Time now) const {
  if (phase_ >= Phase::kCommitting) {
    return HasConcluded(host, now) ? Step::kNothing : Step::kConclude;
  }
  if (phase_ == Phase::kScanning && host == scanner_) return Step::kScan;
  if (!can_replace_ranks()) return Step::kNothing;
  const Rank& rank = ranks_[host];
  if (rank.missing()) return phase_ == Phase::kStaging ? Step::kWait : Step::kNothing;
  const FileProofs& proofs = source_selector_->proofs();
  if (proofs.ViewOf(host) == nullptr) return Step::kPrepare;
  if (phase_ < Phase::kHashing) return Step::kNothing;
  if (!proofs.Unhashed(host).empty()) return Step::kHash;
  if (!rank.cleared) return Step::kWait;
  if (phase_ != Phase::kStaging) return Step::kNothing;
  return rank.phase == LoadTaskState::STAGED && rank.staged.has_value() &&
                 ranks_.WorkerOf(host) != nullptr
             ? Step::kNothing
             : Step::kStage;
}

bool Load::HasConcluded(uint32_t host, absl::Time now) const {
  const LoadTaskState::Phase phase = ranks_.PhaseOf(host);
  const Member* member = fleet_.Find(ranks_[host].worker);
  switch (phase_) {
    case Phase::kCommitting:
      // A host that is away gets a while to come back, also after a restart of the coordinator.
      if (member == nullptr) return now - phase_since_ > timeouts_.reconnect;
      if (!member->connected()) return member->LostFor(now) > timeouts_.reconnect;
      [[fallthrough]];
    case Phase::kResident:
      // A load task that is gone cannot hold up the others: it shows as missing.
      return phase != LoadTaskState::STAGED;
    default:
      return phase == LoadTaskState::PHASE_UNSPECIFIED || phase == LoadTaskState::RETIRED ||
             !member->connected();
  }
}

bool Load::IsBusy(uint32_t host, Step step) const {
  const LoadTaskState* load_task = ranks_.LoadTaskOf(host);
  if (load_task == nullptr) return false;
  switch (step) {
    case Step::kScan:
      return load_task->phase() == LoadTaskState::SCANNING;
    case Step::kPrepare:
      return load_task->phase() == LoadTaskState::PREPARING;
    case Step::kStage:
      return load_task->phase() < LoadTaskState::STAGED &&
             (load_task->phase() >= LoadTaskState::READING || load_task->has_exchange());
    default:
      return load_task->phase() == LoadTaskState::DROPPING;
  }
}

void Load::Remind(uint32_t host, Step step, absl::Time now) {
  Rank& rank = ranks_[host];
  if (IsBusy(host, step) || fleet_.FindConnected(rank.worker) == nullptr) return;
  std::shared_ptr<const Command> command = command_;
  if (step == Step::kPrepare) command = prepare_;
  if (step == Step::kStage) command = source_selector_->StageCommand(host);
  const Command::ActionCase action = step == Step::kHash ? Command::kHash : command->action_case();
  if (std::exchange(rank.action, action) == action && now < rank.commanded + timeouts_.retry)
    return;
  rank.commanded = now;
  if (step == Step::kHash) {
    auto hash = std::make_shared<Command>();
    hash->set_load(record_.id());
    const std::set<uint32_t>& files = source_selector_->proofs().Unhashed(host);
    hash->mutable_hash()->mutable_files()->Assign(files.begin(), files.end());
    command = std::move(hash);
  }
  fleet_.Send(rank.worker, std::move(command));
}

}  // namespace weightlift
