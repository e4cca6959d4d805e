#include <algorithm>
#include <utility>

#include "base/status.h"
#include "coordinator/load/load.h"
#include "coordinator/transfer/source_selector.h"
#include "coordinator/transfer/transfer_scheduler.h"

namespace weightlift {

using internal::Command;
using internal::Part;

void Load::Advance(absl::Time now) {
  if (const absl::Duration pause = now - std::exchange(advanced_, now); pause > kLongPause) {
    for (Seat& seat : seats_) seat.progressed = std::min(seat.progressed + pause, now);
  }
  WatchHosts(now);
  if (tracer_ != nullptr && phase_ <= Phase::kStaging) tracer_->WatchClocks();
  if (director_ != nullptr) {
    if (absl::Status status = director_->Advance(now); !status.ok())
      Release(std::move(status), now);
  }

  bool all_done = true;
  bool all_read = phase_ == Phase::kStaging;
  for (uint32_t host = 0; host < seats_.size(); ++host) {
    all_read = all_read && seats_[host].phase > Part::READING && !seats_[host].vacant();
    const Step step = StepOf(host, now);
    all_done = all_done && step == Step::kNothing;
    if (step > Step::kPatience) Remind(host, step, now);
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
      sourcing_->proofs().Close();
      return Enter(Phase::kVerified, now);
    case Phase::kStaging:
      if (director_ != nullptr && !director_->IsFinal()) return;
      // Before the commit, which ends the loans.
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
  for (const Seat& seat : seats_) sources.push_back({.worker = seat.worker});
  if (director_ == nullptr) return sources;
  for (std::string& worker : director_->Lenders()) {
    sources.push_back({.worker = std::move(worker), .lender = true});
  }
  return sources;
}

void Load::WatchHosts(absl::Time now) {
  for (uint32_t host = 0; host < seats_.size() && phase_ < Phase::kRecovering; ++host) {
    Fail(host, seats_.Watch(host, timeouts_.reconnect, now), now);
    if (!reseating()) Fail(host, seats_[host].vacancy, now);
  }
  if (reseating() && seats_.CountVacant() == seats_.size()) Fail(0, seats_[0].vacancy, now);
  if (phase_ == Phase::kHashing) {
    const auto at_hand = [&](uint32_t host) {
      return !seats_[host].vacant() && sourcing_->proofs().ViewOf(host) != nullptr;
    };
    bool expected = false;
    for (uint32_t host = 0; host < seats_.size(); ++host) expected = expected || !at_hand(host);
    sourcing_->proofs().CallWitnesses(at_hand, expected);
  }
  for (uint32_t host = 0; host < seats_.size() && phase_ < Phase::kRecovering; ++host) {
    Fail(host, CheckHost(host, now), now);
  }
}

absl::Status Load::CheckHost(uint32_t host, absl::Time now) {
  Seat& seat = seats_[host];
  if (phase_ >= Phase::kHashing && !seat.cleared && !seat.vacant() &&
      sourcing_->proofs().IsSettled(host)) {
    WL_RETURN_IF_ERROR(sourcing_->CheckHost(host));
    seat.cleared = true;
  }
  // There, a host may be waiting for another, and the director knows for which.
  if (exchanging()) return absl::OkStatus();
  const Step step = StepOf(host, now);
  if (step <= Step::kPatience) seat.progressed = now;
  if (now - seat.progressed <= timeouts_.stall) return absl::OkStatus();
  return StalledError(timeouts_.stall, step == Step::kStage ? "loading" : "checking files");
}

Load::Step Load::StepOf(uint32_t host, absl::Time now) const {
  if (phase_ >= Phase::kCommitting) {
    return HasConcluded(host, now) ? Step::kNothing : Step::kConclude;
  }
  if (phase_ == Phase::kScanning && host == scanner_) return Step::kScan;
  if (!reseating()) return Step::kNothing;
  const Seat& seat = seats_[host];
  if (seat.vacant()) return phase_ == Phase::kStaging ? Step::kPatience : Step::kNothing;
  const FileProofs& proofs = sourcing_->proofs();
  if (proofs.ViewOf(host) == nullptr) return Step::kPrepare;
  if (phase_ < Phase::kHashing) return Step::kNothing;
  if (!proofs.Unhashed(host).empty()) return Step::kHash;
  if (!seat.cleared) return Step::kPatience;
  if (phase_ != Phase::kStaging) return Step::kNothing;
  return seat.phase == Part::STAGED && seat.staged.has_value() && seats_.Occupant(host) != nullptr
             ? Step::kNothing
             : Step::kStage;
}

bool Load::HasConcluded(uint32_t host, absl::Time now) const {
  const Part::Phase phase = seats_.PhaseOf(host);
  const Member* member = fleet_.Find(seats_[host].worker);
  switch (phase_) {
    case Phase::kCommitting:
      // A host that is away gets a while to come back, also after a restart of the coordinator.
      if (member == nullptr) return now - phase_since_ > timeouts_.reconnect;
      if (!member->connected()) return member->LostFor(now) > timeouts_.reconnect;
      [[fallthrough]];
    case Phase::kResident:
      // A part that is gone cannot hold up the others: it shows as missing.
      return phase != Part::STAGED;
    default:
      return phase == Part::PHASE_UNSPECIFIED || phase == Part::RETIRED || !member->connected();
  }
}

bool Load::IsBusy(uint32_t host, Step step) const {
  const Part* part = seats_.PartOf(host);
  if (part == nullptr) return false;
  switch (step) {
    case Step::kScan:
      return part->phase() == Part::SCANNING;
    case Step::kPrepare:
      return part->phase() == Part::PREPARING;
    case Step::kStage:
      return part->phase() < Part::STAGED &&
             (part->phase() >= Part::READING || part->has_exchange());
    default:
      return part->phase() == Part::DROPPING;
  }
}

void Load::Remind(uint32_t host, Step step, absl::Time now) {
  Seat& seat = seats_[host];
  if (IsBusy(host, step) || fleet_.FindConnected(seat.worker) == nullptr) return;
  std::shared_ptr<const Command> command = command_;
  if (step == Step::kPrepare) command = prepare_;
  if (step == Step::kStage) command = sourcing_->StageCommand(host);
  const Command::ActionCase action = step == Step::kHash ? Command::kHash : command->action_case();
  if (std::exchange(seat.action, action) == action && now < seat.commanded + timeouts_.retry)
    return;
  seat.commanded = now;
  if (step == Step::kHash) {
    auto hash = std::make_shared<Command>();
    hash->set_load(record_.id());
    const std::set<uint32_t>& files = sourcing_->proofs().Unhashed(host);
    hash->mutable_hash()->mutable_files()->Assign(files.begin(), files.end());
    command = std::move(hash);
  }
  fleet_.Send(seat.worker, std::move(command));
}

}  // namespace weightlift
