#include "coordinator/load/load.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/log/check.h"
#include "base/status.h"
#include "coordinator/load/file_report.h"
#include "coordinator/transfer/source_selector.h"
#include "coordinator/transfer/transfer_scheduler.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/checkpoint/shared_manifest.h"
#include "loader/diagnosis/verdict.h"
#include "loader/plan/record.h"
#include "loader/plan/spec.h"
#include "loader/plan/strategy.h"

namespace weightlift {
namespace {

using internal::Command;
using internal::LoadTaskState;

// The time between tries to choose a strategy, which takes a walk over the plan.
constexpr absl::Duration kChoiceInterval = absl::Milliseconds(100);
// Compressing a manifest takes about as long as sending it to this many hosts.
constexpr uint32_t kFewHosts = 4;

std::shared_ptr<Command> CommandFor(const internal::LoadRecord& record) {
  auto command = std::make_shared<Command>();
  command->set_load(record.id());
  return command;
}

// Empty for the phases that are no part of loading.
std::string_view NameInTrace(Load::Phase phase) {
  using enum Load::Phase;
  switch (phase) {
    case kWaiting:
      return "waiting";
    case kScanning:
      return "scanning";
    case kPlanned:
      return "admitting";
    case kPreparing:
      return "preparing";
    case kPrepared:
    case kChosen:
      return "choosing";
    case kHashing:
      return "hashing";
    case kVerified:
      return "making room";
    case kStaging:
      return "staging";
    case kCommitting:
      return "committing";
    case kReleasing:
      return "releasing";
    default:
      return "";
  }
}

// Returns whether any cast overflowed.
bool WarnOfOverflows(v1::Report& report) {
  std::set<std::string> names;
  for (const auto* hosts : {&report.hosts(), &report.lenders()}) {
    for (const v1::HostReport& host : *hosts) {
      names.insert(host.overflowed_tensors().begin(), host.overflowed_tensors().end());
    }
  }
  if (!names.empty()) report.add_warnings(OverflowWarning({names.begin(), names.end()}));
  return !names.empty();
}

}  // namespace

Load::Load(Fleet& fleet, const Timeouts& timeouts, internal::LoadRecord record, absl::Time now)
    : fleet_(fleet),
      timeouts_(timeouts),
      record_(std::move(record)),
      phase_since_(now),
      ranks_(fleet, record_.id()) {
  if (request().spec().trace())
    tracer_ = std::make_unique<Tracer>(fleet, timeouts, record_.id(), now);
}

Load::Load(Load&& other) noexcept = default;
Load::~Load() = default;

void Load::Enter(Phase phase, absl::Time now) {
  if (const std::string_view name = NameInTrace(phase_); tracer_ != nullptr && !name.empty()) {
    tracer_->AddPhase(name, phase_since_, now);
  }
  phase_ = phase;
  phase_since_ = now;
  if (phase < Phase::kCommitting) return;
  transfer_scheduler_.reset();
  source_selector_.reset();
  manifest_.reset();
  prepare_.reset();
}

void Load::Fail(uint32_t host, const absl::Status& error, absl::Time now) {
  if (!error.ok()) Release(Annotate(error, ranks_.LabelOf(host)), now);
}

void Load::Start(const std::vector<std::string>& workers, const internal::NameHistory& history,
                 uint64_t order, absl::Time now) {
  CHECK(phase_ == Phase::kWaiting);
  started_ = now;
  if (!record_.has_only_host()) {
    record_.set_version(history.last_version() + 1);
    record_.set_first_weights(history.first_weights());
    record_.set_order(order);
  }
  for (const std::string& worker : workers) {
    ranks_.Give(ranks_.size(), worker, now);
    record_.add_workers(worker);
  }
  std::shared_ptr<Command> scan = CommandFor(record_);
  *scan->mutable_scan()->mutable_record() = record_;
  command_ = std::move(scan);
  Enter(Phase::kScanning, now);
  if (given_scan_ != nullptr) TakeScanned(*std::exchange(given_scan_, nullptr), now);
}

void Load::Adopt(internal::LoadRecord record, absl::Time now) {
  CHECK(phase_ == Phase::kWaiting || phase_ == Phase::kRecovering);
  record_ = std::move(record);
  tracer_.reset();  // The start of the trace was lost with the previous coordinator.
  records_differ_ = request().workers().empty();
  ranks_ = Ranks(fleet_, record_.id());
  for (const std::string& worker : record_.workers()) ranks_.Give(ranks_.size(), worker, now);
  Enter(Phase::kRecovering, now);
}

void Load::Receive(const std::string& worker, const internal::WorkerMessage& answer,
                   absl::Time now) {
  if (answer.has_traced() && tracer_ != nullptr)
    return tracer_->Receive(worker, answer.traced(), now);
  const std::optional<uint32_t> host = ranks_.HostOf(worker);
  if (!host.has_value() || ranks_.WorkerOf(*host) == nullptr) return;
  if (answer.has_scanned() && phase_ == Phase::kScanning && *host == scanner_) {
    return TakeScanned(answer.scanned(), now);
  }
  if (!can_replace_ranks()) return;
  Rank& rank = ranks_[*host];
  if (answer.has_prepared() && source_selector_->proofs().ViewOf(*host) == nullptr) {
    Fail(*host, source_selector_->SetView(*host, answer.prepared().view()), now);
  } else if (answer.has_hashed()) {
    const auto mismatch = source_selector_->proofs().Receive(*host, answer.hashed());
    if (mismatch.has_value()) Fail(mismatch->host, mismatch->error, now);
  } else if (answer.has_staged() && phase_ == Phase::kStaging && !rank.staged.has_value()) {
    rank.staged = answer.staged().report();
    rank.stage_times = answer.staged().stage_times();
    rank.file_outcomes = answer.staged().file_outcomes();
    if (digests_ != nullptr) Fail(*host, digests_->Set(*host, answer.staged().digests()), now);
  }
}

void Load::TakeScanned(const internal::WorkerMessage::Scanned& scanned, absl::Time now) {
  if (const absl::Status missing = FromError(scanned.not_found()); !missing.ok()) {
    first_not_found_.Update(missing);
    if (request().spec().strategy() == "local" || ++scanner_ == ranks_.size()) {
      Fail(0, first_not_found_, now);
    }
  } else if (absl::Status planned = PlanFrom(scanned); !planned.ok()) {
    Release(std::move(planned), now);
  } else {
    Enter(Phase::kPlanned, now);
  }
}

absl::Status Load::NoteScan(const internal::WorkerMessage::Scanned& scanned) {
  if (record_.has_only_host()) {
    if (!record_.fingerprint().empty() && scanned.fingerprint() == record_.fingerprint()) {
      return absl::OkStatus();
    }
    return absl::FailedPreconditionError(
        record_.fingerprint().empty()
            ? "the storage does not say whether the checkpoint has changed since it was loaded"
            : "the checkpoint has changed since it was loaded, or this host has another copy of "
              "it");
  }
  record_.set_fingerprint(scanned.fingerprint());
  *record_.mutable_family_rules() = scanned.family_rules();
  *record_.mutable_keep_f32() = scanned.keep_f32();
  record_.set_resolved_checkpoint(scanned.resolved_checkpoint());
  for (const std::string& worker : record_.workers()) {
    const auto& devices = fleet_.Find(worker)->state.devices();
    internal::LoadRecord::Host& host = *record_.add_hosts();
    host.set_cuda(devices[0].cuda());
    host.set_devices(devices.size());
  }
  return absl::OkStatus();
}

absl::Status Load::PlanFrom(const internal::WorkerMessage::Scanned& scanned) {
  WL_RETURN_IF_ERROR(NoteScan(scanned));
  WL_ASSIGN_OR_RETURN(auto manifest, SharedManifest(scanned.manifest()));
  WL_ASSIGN_OR_RETURN(Plan plan, imagined_.empty()
                                     ? PlanOfRecord(manifest, record_)
                                     : MakePlan(manifest, request().spec(), imagined_,
                                                OptionsOf(record_), record_.family_rules()));
  WL_ASSIGN_OR_RETURN(report_,
                      MeasurePlan(plan, {scanned.warnings().begin(), scanned.warnings().end()}));
  for (uint32_t host = 0; host < ranks_.size() && imagined_.empty(); ++host) {
    WL_RETURN_IF_ERROR(Annotate(DescribeHost(host), ranks_.LabelOf(host)));
  }
  if (request().name().empty()) {
    return ImagineStrategy(plan, request().spec().strategy(), scanned.view().shared(),
                           scanned.view().cached(), report_);
  }
  report_.set_name(request().name());
  report_.set_version(record_.version());
  report_.clear_strategy();
  report_.set_resolved_checkpoint(record_.resolved_checkpoint());
  ReportVersions(*manifest, report_);
  manifest_ = manifest;
  if (request().spec().digest()) digests_ = std::make_shared<Digests>(plan);
  source_selector_ = std::make_unique<SourceSelector>(fleet_, ranks_, std::move(manifest),
                                                      std::move(plan), scanner_, scanned.view());
  prepare_ = CommandFor(record_);
  *prepare_->mutable_prepare()->mutable_record() = record_;
  prepare_->mutable_prepare()->set_manifest(
      ranks_.size() > kFewHosts ? CompressManifest(scanned.manifest()) : scanned.manifest());
  return absl::OkStatus();
}

absl::Status Load::DescribeHost(uint32_t host) {
  v1::HostReport& report = *report_.mutable_hosts(static_cast<int>(host));
  report.set_worker_id(ranks_[host].worker);
  for (int local = 0; local < report.devices_size(); ++local) {
    const internal::Device& device = fleet_.Find(report.worker_id())->state.devices(local);
    WL_RETURN_IF_ERROR(FromError(device.error()));
    report.mutable_devices(local)->set_name(device.name());
    report.mutable_devices(local)->set_uuid(device.uuid());
    report.mutable_devices(local)->set_model(device.model());
  }
  return absl::OkStatus();
}

void Load::Admit(const std::vector<uint64_t>& replaces, absl::Time now) {
  CHECK(phase_ == Phase::kPlanned);
  admitted_ = true;
  prepare_->mutable_prepare()->mutable_replaces()->Assign(replaces.begin(), replaces.end());
  Enter(Phase::kPreparing, now);
}

void Load::Choose(std::span<const internal::LoadRecord* const> committed, absl::Time now) {
  CHECK(phase_ == Phase::kPrepared);
  if (now < next_choice_) return;
  next_choice_ = now + kChoiceInterval;
  uint64_t least_staging = UINT64_MAX;
  for (const v1::HostReport& host : report_.hosts()) {
    least_staging = std::min(least_staging, host.staging_bytes());
  }
  const absl::StatusOr<bool> chosen =
      source_selector_->Choose(record_, committed, now - phase_since_ < timeouts_.late, report_);
  if (!chosen.ok()) return Release(chosen.status(), now);
  if (!*chosen) return;
  staging_grew_ =
      report_.strategy() == "exchange" && report_.hosts(0).staging_bytes() > least_staging;
  Enter(Phase::kChosen, now);
}

void Load::Hash(absl::Time now) {
  CHECK(phase_ == Phase::kChosen);
  Enter(Phase::kHashing, now);
}

void Load::Stage(absl::Time now) {
  CHECK(phase_ == Phase::kVerified);
  transfer_scheduler_ = source_selector_->NewTransferScheduler(timeouts_, record_, now);
  Enter(Phase::kStaging, now);
}

void Load::Commit(absl::Time now) {
  CHECK(phase_ == Phase::kStaging || phase_ == Phase::kRecovering);
  if (phase_ == Phase::kStaging) AddMeasurements();
  if (WarnOfOverflows(report_)) record_.set_overflowed(true);
  std::shared_ptr<Command> commit = CommandFor(record_);
  commit->mutable_commit()->set_overflowed(record_.overflowed());
  if (records_differ_) *commit->mutable_commit()->mutable_workers() = record_.workers();
  command_ = std::move(commit);
  Enter(Phase::kCommitting, now);
}

void Load::AddMeasurements() {
  std::vector<internal::StageTimes> all_stage_times;
  std::vector<internal::FileOutcomes> outcomes;
  if (transfer_scheduler_ != nullptr) all_stage_times = transfer_scheduler_->AddCounts(report_);
  for (int host = 0; host < report_.hosts_size(); ++host) {
    const Rank& rank = ranks_[host];
    if (rank.staged.has_value()) report_.mutable_hosts(host)->MergeFrom(*rank.staged);
    report_.mutable_hosts(host)->set_worker_id(rank.worker);
    if (transfer_scheduler_ == nullptr) all_stage_times.push_back(rank.stage_times);
    outcomes.push_back(transfer_scheduler_ == nullptr
                           ? rank.file_outcomes
                           : ranks_.LoadTaskOf(host)->exchange().file_outcomes());
  }
  ReportChecks(*manifest_, outcomes, report_);
  Diagnose(all_stage_times, report_);
  if (tracer_ == nullptr) return;
  if (std::string gap = tracer_->Close(TraceSources()); !gap.empty()) {
    report_.add_warnings(std::move(gap));
  }
}

void Load::Release(absl::Status outcome, absl::Time now) {
  if (phase_ >= Phase::kReleasing) return;
  outcome_ = std::move(outcome);
  digests_.reset();
  if (tracer_ != nullptr) tracer_->Discard();
  std::shared_ptr<Command> drop = CommandFor(record_);
  drop->mutable_drop();
  command_ = std::move(drop);
  Enter(Phase::kReleasing, now);
}

void Load::ReplaceRank(uint32_t host, const std::string& worker, absl::Time now) {
  CHECK(can_replace_ranks() && ranks_[host].missing());
  if (worker != ranks_[host].worker) {
    records_differ_ = true;
    record_.set_workers(static_cast<int>(host), worker);
    // A copy, since the old command may still be in flight.
    prepare_ = std::make_shared<Command>(*prepare_);
    *prepare_->mutable_prepare()->mutable_record() = record_;
  }
  ranks_.Give(host, worker, now);
  source_selector_->proofs().Forget(host);
  report_.clear_seconds();
  Fail(host, DescribeHost(host), now);
}

void Load::ForEachReservation(absl::FunctionRef<void(const v1::HostReport&)> visit) const {
  if (!admitted_ || phase_ == Phase::kEnded) return;
  for (uint32_t host = 0; host < ranks_.size(); ++host) {
    if (ranks_[host].missing() && ranks_.WorkerOf(host) == nullptr) continue;
    const LoadTaskState::Phase phase = ranks_.PhaseOf(host);
    // A load that is releasing may still have a command to allocate on its way.
    if (phase_ < Phase::kCommitting ? phase < LoadTaskState::READING
                                    : phase == LoadTaskState::PREPARED) {
      visit(report_.hosts(static_cast<int>(host)));
    }
  }
}

}  // namespace weightlift
