#include "coordinator/load/model_view.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

// Why the worker's shards cannot be used. Empty if they can.
std::string Defect(const Load& load, const Fleet& fleet, const std::string& worker) {
  const Member* member = fleet.FindConnected(worker);
  if (member == nullptr) return "is not connected";
  const internal::LoadTaskState* load_task = member->LoadTaskOf(load.record().id());
  if (load_task == nullptr || load_task->phase() > internal::LoadTaskState::COMMITTED)
    return "has lost its shards";
  if (!load_task->reload_error().empty()) {
    return "could not reload its shards: " + Printable(load_task->reload_error());
  }
  return load_task->phase() == internal::LoadTaskState::COMMITTED ? ""
                                                                  : "has stalled before its commit";
}

// What the host's LoadTaskState.done_bytes counts towards.
uint64_t BytesToDo(const v1::Report& report, const v1::HostReport& host) {
  if (report.strategy() != "exchange") return host.storage_bytes();
  uint64_t bytes = 0;
  for (const v1::DeviceReport& device : host.devices()) bytes += device.weight_bytes();
  return bytes;
}

}  // namespace

v1::Model::State StateOf(const Load& load, const Fleet& fleet) {
  switch (load.phase()) {
    case Load::Phase::kWaiting:
      return v1::Model::WAITING;
    case Load::Phase::kStaging:
      return v1::Model::LOADING;
    case Load::Phase::kRecovering:
    case Load::Phase::kCommitting:
      return v1::Model::COMMITTING;
    case Load::Phase::kResident:
      return IsWhole(load, fleet) ? v1::Model::READY : v1::Model::INCOMPLETE;
    case Load::Phase::kReleasing:
      return v1::Model::RELEASING;
    case Load::Phase::kEnded:
      if (load.outcome().ok()) return v1::Model::UNLOADED;
      return absl::IsCancelled(load.outcome()) ? v1::Model::CANCELLED : v1::Model::FAILED;
    default:
      return v1::Model::CHECKING;
  }
}

bool IsWhole(const Load& load, const Fleet& fleet) {
  return load.phase() == Load::Phase::kResident &&
         std::ranges::all_of(load.record().workers(), [&](const std::string& worker) {
           return Defect(load, fleet, worker).empty();
         });
}

std::string DescribeDefects(const Load& load, const Fleet& fleet) {
  std::vector<std::string> defects;
  for (const std::string& worker : load.record().workers()) {
    const std::string defect = Defect(load, fleet, worker);
    if (!defect.empty()) defects.push_back(absl::StrCat(fleet.LabelOf(worker), " ", defect));
  }
  return ListSome(defects);
}

bool IsListed(const LoadEntry& entry, const Fleet& fleet) {
  return entry.load.phase() != Load::Phase::kEnded || IsHeld(entry.load, fleet);
}

v1::Model ViewOf(const LoadEntry& entry, const Fleet& fleet) {
  const Load& load = entry.load;
  v1::Model model;
  model.set_name(load.request().name());
  model.set_version(load.record().version());
  const v1::LoadSpec& spec = load.request().spec();
  model.set_checkpoint(spec.checkpoint());
  model.set_resolved_checkpoint(load.record().resolved_checkpoint());
  model.set_layout(spec.has_rules() ? "rules" : spec.preset());
  if (model.layout().empty()) model.set_layout("replicate");
  model.set_mesh(load.report().mesh().empty() ? spec.mesh() : load.report().mesh());
  model.set_dtype(spec.dtype());
  model.set_state(StateOf(load, fleet));
  if (!load.outcome().ok()) *model.mutable_error() = ToError(load.outcome());
  for (const v1::HostReport& host : load.report().hosts()) {
    model.set_total_bytes(model.total_bytes() + BytesToDo(load.report(), host));
  }
  for (const std::string& worker : load.record().workers()) {
    v1::Model::Host& host = *model.add_hosts();
    host.set_worker_id(worker);
    const internal::LoadTaskState* load_task = fleet.LoadTaskOn(worker, entry.id());
    if (load_task == nullptr) continue;
    host.set_bytes(std::reduce(load_task->device_bytes().begin(), load_task->device_bytes().end()));
    host.set_clients(load_task->clients());
    host.set_dirty(load_task->dirty());
    model.set_done_bytes(model.done_bytes() + load_task->done_bytes());
  }
  if (model.state() == v1::Model::READY) model.set_total_bytes(model.done_bytes());
  if (model.state() == v1::Model::INCOMPLETE) model.set_detail(DescribeDefects(load, fleet));
  if (model.state() == v1::Model::WAITING && !entry.missing.empty()) {
    model.set_detail(absl::StrCat("waiting for ", entry.missing));
  }
  if (load.can_replace_ranks() && load.ranks().CountMissing() > 0) {
    model.set_detail(absl::StrCat("waiting for ", load.ranks().DescribeMissingRanks()));
  }
  return model;
}

v1::Model ViewWithReport(const LoadEntry& entry, const Fleet& fleet) {
  v1::Model model = ViewOf(entry, fleet);
  if (!entry.load.report().hosts().empty()) *model.mutable_report() = entry.load.report();
  return model;
}

absl::Status ResultOf(const v1::Model& model) {
  if (model.state() == v1::Model::READY) return absl::OkStatus();
  if (model.has_error()) return FromError(model.error());
  return absl::AbortedError(
      absl::StrCat("version ", model.version(), " of ", Quote(model.name()),
                   model.state() == v1::Model::INCOMPLETE
                       ? " is incomplete: " + model.detail() + "; load it again"
                       : " has been unloaded or superseded"));
}

absl::Status NoSuchModel(const std::string& name, uint64_t version) {
  return absl::NotFoundError(absl::StrCat(
      "there is no ", version == 0 ? "model" : absl::StrCat("version ", version, " of"), " ",
      Quote(name)));
}

}  // namespace weightlift
