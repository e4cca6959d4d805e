#include "coordinator/load.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "loader/base/status.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

using internal::Command;
using internal::Part;

constexpr absl::Duration kLongPause = absl::Milliseconds(500);

std::shared_ptr<const Command> Simple(uint64_t load, Command::Empty* (Command::*action)()) {
  auto command = std::make_shared<Command>();
  command->set_load(load);
  (*command.*action)();
  return command;
}

}  // namespace

Load::Load(Fleet& fleet, const Timeouts& timeouts, internal::LoadRecord record, absl::Time now)
    : fleet_(fleet), timeouts_(timeouts), record_(std::move(record)), phase_since_(now) {}

void Load::Enter(Phase phase, std::shared_ptr<const Command> command, absl::Time now) {
  phase_ = phase;
  phase_since_ = now;
  command_ = std::move(command);
  for (Seat& seat : seats_) {
    seat.commanded = absl::InfinitePast();
    seat.progressed = now;
  }
}

void Load::Start(std::vector<std::string> workers, uint64_t version, uint64_t order,
                 absl::Time now) {
  CHECK(phase_ == Phase::kWaiting);
  started_ = now;
  record_.set_version(version);
  record_.set_order(order);
  for (std::string& worker : workers) {
    seats_.push_back({.incarnation = fleet_.Find(worker)->state.incarnation()});
    record_.add_workers(std::move(worker));
  }
  auto scan = std::make_shared<Command>();
  scan->set_load(record_.id());
  *scan->mutable_scan()->mutable_record() = record_;
  // Samples are for other hosts to compare with, and a dry run reads nothing but headers.
  scan->mutable_scan()->set_sample(seats_.size() > 1 && !request().name().empty());
  Enter(Phase::kScanning, std::move(scan), now);
}

void Load::Adopt(absl::Time now) {
  CHECK(phase_ == Phase::kWaiting);
  seats_.resize(record_.workers_size());
  Enter(Phase::kRecovering, nullptr, now);
}

void Load::Receive(const std::string& worker, const internal::WorkerMessage::Scanned& scanned,
                   absl::Time now) {
  if (phase_ != Phase::kScanning || worker != record_.workers(0)) return;
  if (absl::Status planned = PlanFrom(scanned); !planned.ok()) {
    return Release(std::move(planned), now);
  }
  Enter(Phase::kPlanned, nullptr, now);
}

absl::Status Load::PlanFrom(const internal::WorkerMessage::Scanned& scanned) {
  prepare_ = std::make_unique<Command>();
  prepare_->set_load(record_.id());
  Command::Prepare& prepare = *prepare_->mutable_prepare();
  *prepare.mutable_record() = record_;
  prepare.set_manifest(scanned.manifest());
  std::vector<HostShape> shapes;
  for (const std::string& worker : record_.workers()) {
    const auto& devices = fleet_.Find(worker)->state.devices();
    Command::Prepare::Host& host = *prepare.add_hosts();
    host.set_cuda(devices[0].cuda());
    host.set_devices(devices.size());
    shapes.push_back({host.cuda() ? DeviceKind::kCuda : DeviceKind::kCpu, host.devices()});
  }

  if (!imagined_.empty()) shapes = imagined_;

  WL_ASSIGN_OR_RETURN(Manifest manifest, DecodeManifest(scanned.manifest()));
  WL_ASSIGN_OR_RETURN(Plan plan, MakePlan(std::make_shared<const Manifest>(std::move(manifest)),
                                          request().spec(), std::move(shapes)));
  WL_ASSIGN_OR_RETURN(report_,
                      MeasurePlan(plan, {scanned.warnings().begin(), scanned.warnings().end()}));
  if (!imagined_.empty()) return absl::OkStatus();
  report_.set_name(request().name());
  if (!request().name().empty()) report_.set_version(record_.version());
  if (request().spec().digest()) digests_ = std::make_shared<Digests>(std::move(plan));

  for (int i = 0; i < report_.hosts_size(); ++i) {
    v1::HostReport& host = *report_.mutable_hosts(i);
    host.set_worker_id(record_.workers(i));
    for (int local = 0; local < host.devices_size(); ++local) {
      const internal::Device& device = fleet_.Find(host.worker_id())->state.devices(local);
      WL_RETURN_IF_ERROR(Annotate(FromError(device.error()), fleet_.LabelOf(host.worker_id())));
      host.mutable_devices(local)->set_name(device.name());
      host.mutable_devices(local)->set_uuid(device.uuid());
      host.mutable_devices(local)->set_model(device.model());
    }
  }
  return absl::OkStatus();
}

void Load::Admit(const std::vector<uint64_t>& replaces, absl::Time now) {
  CHECK(phase_ == Phase::kPlanned);
  admitted_ = true;
  prepare_->mutable_prepare()->mutable_replaces()->Assign(replaces.begin(), replaces.end());
  Enter(Phase::kPreparing, std::move(prepare_), now);
}

void Load::Stage(absl::Time now) {
  CHECK(phase_ == Phase::kPrepared);
  Enter(Phase::kStaging, Simple(record_.id(), &Command::mutable_stage), now);
}

void Load::Commit(absl::Time now) {
  CHECK(phase_ == Phase::kStaging || phase_ == Phase::kRecovering);
  Enter(Phase::kCommitting, Simple(record_.id(), &Command::mutable_commit), now);
}

void Load::Receive(const std::string& worker, const internal::WorkerMessage::Staged& staged,
                   absl::Time now) {
  const size_t host = std::ranges::find(record_.workers(), worker) - record_.workers().begin();
  if (phase_ != Phase::kStaging || host == seats_.size() || seats_[host].staged) return;
  if (digests_ != nullptr) {
    const absl::Status set = digests_->Set(host, staged.digests());
    if (!set.ok()) return Release(Annotate(set, fleet_.LabelOf(worker)), now);
  }
  v1::HostReport& report = *report_.mutable_hosts(static_cast<int>(host));
  report.MergeFrom(staged.report());
  report.set_worker_id(worker);
  seats_[host].staged = true;
}

void Load::Release(absl::Status outcome, absl::Time now) {
  if (phase_ >= Phase::kReleasing) return;
  outcome_ = std::move(outcome);
  prepare_.reset();
  digests_.reset();
  Enter(Phase::kReleasing, Simple(record_.id(), &Command::mutable_drop), now);
}

void Load::Advance(absl::Time now) {
  // While the coordinator itself was paused, it could not hear of any host's progress.
  if (const absl::Duration pause = now - std::exchange(advanced_, now); pause > kLongPause) {
    for (Seat& seat : seats_) seat.progressed = std::min(seat.progressed + pause, now);
  }
  for (size_t host = 0; host < seats_.size() && phase_ < Phase::kRecovering; ++host) {
    if (const absl::Status health = CheckHost(host, now); !health.ok()) {
      Release(Annotate(health, fleet_.LabelOf(record_.workers(static_cast<int>(host)))), now);
    }
  }
  if (command_ == nullptr) return;

  bool all_done = true;
  bool all_read = true;
  for (size_t host = 0; host < seats_.size(); ++host) {
    all_read = all_read && PhaseOf(host) > Part::READING;
    if (IsDone(host, now)) continue;
    all_done = false;
    const std::string& worker = record_.workers(static_cast<int>(host));
    if (IsBusy(host) || fleet_.FindConnected(worker) == nullptr ||
        now < seats_[host].commanded + timeouts_.retry) {
      continue;
    }
    seats_[host].commanded = now;
    fleet_.Send(worker, command_);
  }
  if (phase_ == Phase::kStaging && (all_read || all_done) && report_.seconds() == 0) {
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
      return Enter(Phase::kPrepared, nullptr, now);
    case Phase::kStaging:
      return Commit(now);
    // These two keep their commands, for a host that was away.
    case Phase::kCommitting:
      return Enter(Phase::kResident, command_, now);
    case Phase::kReleasing:
      return Enter(Phase::kEnded, command_, now);
    default:
      return;
  }
}

absl::Status Load::CheckHost(size_t host, absl::Time now) {
  const Member& member = *fleet_.Find(record_.workers(static_cast<int>(host)));
  Seat& seat = seats_[host];
  if (member.state.incarnation() != seat.incarnation) {
    return absl::AbortedError("it restarted during the load");
  }
  if (const Part* part = member.PartOf(record_.id()); part != nullptr) {
    WL_RETURN_IF_ERROR(FromError(part->error()));
    if (part->phase() >= Part::FAILED) return absl::AbortedError("it gave up its part");
    if (part->phase() != seat.phase || part->steps() != seat.steps) seat.progressed = now;
    seat.phase = part->phase();
    seat.steps = part->steps();
  }
  if (member.LostFor(now) > timeouts_.reconnect) {
    return absl::AbortedError("its connection was lost during the load");
  }
  if (command_ != nullptr && !IsDone(host, now) && now - seat.progressed > timeouts_.stall) {
    return absl::DeadlineExceededError(
        absl::StrCat("it has stalled, with no progress for ", absl::FormatDuration(timeouts_.stall),
                     " while ", phase_ == Phase::kStaging ? "loading" : "checking files",
                     "; check its storage, or raise --stall-timeout"));
  }
  return absl::OkStatus();
}

Part::Phase Load::PhaseOf(size_t host) const {
  const Member* member = fleet_.Find(record_.workers(static_cast<int>(host)));
  const Part* part = member == nullptr ? nullptr : member->PartOf(record_.id());
  return part == nullptr ? Part::PHASE_UNSPECIFIED : part->phase();
}

bool Load::IsDone(size_t host, absl::Time now) const {
  const Part::Phase phase = PhaseOf(host);
  const Member* member = fleet_.Find(record_.workers(static_cast<int>(host)));
  switch (phase_) {
    case Phase::kScanning:
      return host > 0;
    case Phase::kPreparing:
      return phase >= Part::PREPARED;
    case Phase::kStaging:
      return phase == Part::STAGED && seats_[host].staged && member->connected();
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

bool Load::IsBusy(size_t host) const {
  const Part::Phase phase = PhaseOf(host);
  switch (phase_) {
    case Phase::kScanning:
      return phase == Part::SCANNING;
    case Phase::kPreparing:
      return phase == Part::PREPARING;
    case Phase::kStaging:
      return phase == Part::READING || phase == Part::DIGESTING;
    default:
      return phase == Part::DROPPING;
  }
}

void Load::ForEachReservation(absl::FunctionRef<void(const v1::HostReport&)> visit) const {
  if (!admitted_ || phase_ == Phase::kEnded) return;
  for (int host = 0; host < report_.hosts_size(); ++host) {
    const Part::Phase phase = PhaseOf(host);
    // A load that is releasing may still have a command to allocate on its way.
    if (phase_ < Phase::kCommitting ? phase < Part::READING : phase == Part::PREPARED) {
      visit(report_.hosts(host));
    }
  }
}

}  // namespace weightlift
