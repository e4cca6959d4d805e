#include "coordinator/transfer/source_selector.h"

#include <map>
#include <utility>
#include <vector>

#include "base/status.h"
#include "coordinator/transfer/block_runs.h"
#include "coordinator/transfer/source_peers.h"
#include "loader/plan/strategy.h"

namespace weightlift {

using internal::Command;

namespace {

// `measured` is MeasurePlan's report, and so has the reads of the strategy "local".
RateWatch::Volumes VolumesOf(const v1::Report& measured, const ReadAssignments& read_assignments) {
  RateWatch::Volumes volumes;
  for (const v1::HostReport& host : measured.hosts()) volumes.local_reads += host.storage_bytes();
  for (const Traffic& host : read_assignments.traffic) {
    volumes.exchange_reads += host.storage_bytes;
    volumes.sends.push_back(host.sent_bytes);
  }
  return volumes;
}

}  // namespace

SourceSelector::SourceSelector(Fleet& fleet, const Ranks& ranks,
                               std::shared_ptr<const Manifest> manifest, Plan plan,
                               uint32_t scanner, internal::StorageView scanner_view)
    : fleet_(fleet),
      ranks_(ranks),
      manifest_(std::move(manifest)),
      plan_(std::move(plan)),
      scanner_view_(std::move(scanner_view)),
      proofs_(*manifest_, ranks.size(), scanner) {}

absl::Status SourceSelector::SetView(uint32_t host, const internal::StorageView& view) {
  WL_RETURN_IF_ERROR(proofs_.SetView(host, view));
  // A host that comes late reads its own shards, unless source peers have all the bytes.
  if (stage_ != nullptr &&
      (exchange_ == nullptr || exchange_->source_map().BytesOf(kStorageSource) > 0)) {
    RequireAllHashes(host);
  }
  return absl::OkStatus();
}

void SourceSelector::RequireAllHashes(uint32_t host) {
  const internal::StorageView* view = proofs_.ViewOf(host);
  if (view == nullptr) return;
  for (const uint32_t file : view->unproven_files()) proofs_.Require(host, file);
}

absl::StatusOr<bool> SourceSelector::Choose(const internal::LoadRecord& record,
                                            std::span<const internal::LoadRecord* const> committed,
                                            bool may_wait, v1::Report& report) {
  std::vector<HostSituation> hosts;
  bool all_known = true;
  bool any_unproven = false;
  for (uint32_t host = 0; host < ranks_.size(); ++host) {
    const internal::StorageView* view = proofs_.ViewOf(host);
    if (view == nullptr || ranks_[host].missing()) {
      all_known = false;
      hosts.push_back({.shared = scanner_view_.shared()});
      continue;
    }
    any_unproven = any_unproven || !view->unproven_files().empty();
    hosts.push_back({.label = ranks_.LabelOf(host),
                     .shared = view->shared(),
                     .cached = view->cached(),
                     .machine = fleet_.Find(ranks_[host].worker)->state.machine(),
                     .missing_files = static_cast<uint32_t>(view->missing_files_size()),
                     .reachable = !fleet_.Find(ranks_[host].worker)->state.peer_address().empty()});
  }
  const std::string& asked = record.request().spec().strategy();
  SourcePeerChoice source_peers;
  if (asked != "local") {
    source_peers = ChooseSourcePeers(plan_, manifest_, record.fingerprint(), committed, fleet_);
  }
  absl::StatusOr<StrategyChoice> choice =
      ChooseStrategy(plan_, report, asked, hosts, source_peers.peer_bytes);
  if (may_wait && (!choice.ok() || choice->awaits_peers)) return false;
  WL_RETURN_IF_ERROR(choice.status());
  ReportStrategy(*choice, report);

  auto stage = std::make_shared<Command>();
  stage->set_load(record.id());
  stage->mutable_stage()->set_exchange(choice->exchange);
  stage_ = stage;
  if (choice->exchange) {
    if (source_peers.resident.has_value()) {
      *stage->mutable_stage()->mutable_resident_source() = std::move(source_peers.resident_source);
    }
    PlanExchange(source_peers.resident);
    origins_ =
        PlanOrigins(*exchange_, read_assignments_, MapMachines(record, *stage->mutable_stage()));
    for (const v1::HostReport& host : report.hosts()) {
      for (const v1::DeviceReport& device : host.devices()) total_bytes_ += device.weight_bytes();
    }
    if (choice->goes_by_rates) volumes_ = VolumesOf(report, read_assignments_);
    ReportReadAssignments(*exchange_, read_assignments_, report);
  } else {
    stage = std::make_shared<Command>(*stage);
    stage->mutable_stage()->set_through_cache(true);
    stage_through_cache_ = std::move(stage);
    through_cache_ = std::move(choice->through_cache);
  }
  if (choice->exchange && source_peers.peer_bytes > 0) return true;
  // Any host may come to read for itself or for another, and none can hash once it stages. One
  // that comes later will need the hashes too, unless it finds the same files on shared storage.
  for (uint32_t host = 0; host < ranks_.size(); ++host) RequireAllHashes(host);
  if (any_unproven || (!all_known && !scanner_view_.shared())) proofs_.HashAllFiles();
  return true;
}

std::vector<uint32_t> SourceSelector::MapMachines(const internal::LoadRecord& record,
                                                  Command::Stage& stage) const {
  std::map<std::string, uint32_t> numbers;
  std::vector<uint32_t> machines;
  std::vector<uint32_t> senders;  // By machine.
  for (const auto* workers : {&record.workers(), &stage.resident_source().record().workers()}) {
    for (const std::string& worker : *workers) {
      const Member* member = fleet_.Find(worker);
      const bool known = member != nullptr && !member->state.machine().empty();
      machines.push_back(
          numbers.try_emplace(known ? member->state.machine() : "worker " + worker, numbers.size())
              .first->second);
      senders.resize(numbers.size());
      ++senders[machines.back()];
    }
  }
  for (int host = 0; host < record.workers_size(); ++host) {
    stage.mutable_topology()->add_machines(machines[host]);
    if (senders[machines[host]] == 1) continue;
    stage.mutable_topology()->add_addresses(
        fleet_.Find(record.workers(host))->state.peer_address());
  }
  return machines;
}

void SourceSelector::PlanExchange(const std::optional<Resident>& resident) {
  exchange_ = std::make_unique<ExchangePlan>(plan_, resident);
  const auto has = [&](uint32_t host, uint32_t file) {
    return !ranks_[host].missing() && proofs_.Has(host, file);
  };
  // A file that nobody has now goes to host 0, from whom the TaskBoard takes it until someone does.
  std::vector<bool> had(manifest_->files().size());
  for (uint32_t file = 0; file < had.size(); ++file) {
    for (uint32_t host = 0; host < ranks_.size() && !had[file]; ++host) had[file] = has(host, file);
  }
  read_assignments_ = AssignReads(*exchange_, [&](uint32_t host, uint32_t file) {
    return had[file] ? has(host, file) : host == 0;
  });
  for (const ReadAssignment& read_assignment : read_assignments_.read_assignments) {
    if (read_assignment.source_id != kStorageSource) continue;
    for (const auto& [file, runs] : BlockRuns(read_assignment.runs).ByFile(*exchange_)) {
      proofs_.Require(read_assignment.sender, file);
    }
  }
}

absl::Status SourceSelector::CheckHost(uint32_t host) const {
  return exchange_ != nullptr ? proofs_.CheckCompared(host) : proofs_.CheckReadsAll(host);
}

const std::shared_ptr<const Command>& SourceSelector::StageCommand(uint32_t host) const {
  return exchange_ == nullptr && through_cache_[host] ? stage_through_cache_ : stage_;
}

std::unique_ptr<TransferScheduler> SourceSelector::NewTransferScheduler(
    const Timeouts& timeouts, const internal::LoadRecord& record, absl::Time now) {
  if (exchange_ == nullptr) return nullptr;
  return std::make_unique<TransferScheduler>(
      TransferScheduler::Context{fleet_, timeouts, ranks_, proofs_, *exchange_}, record,
      TransferScheduler::Start{stage_->stage(), read_assignments_, origins_, total_bytes_,
                               volumes_},
      now);
}

}  // namespace weightlift
