#include "coordinator/model_view.h"

#include <numeric>

#include "absl/strings/str_cat.h"
#include "loader/base/text.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

// Why the worker's part cannot be used, or nothing.
std::string_view Defect(const Load& load, const Fleet& fleet, const std::string& worker) {
  const Member* member = fleet.FindConnected(worker);
  if (member == nullptr) return "is not connected";
  const internal::Part* part = member->PartOf(load.record().id());
  if (part == nullptr || part->phase() > internal::Part::COMMITTED) return "has lost its part";
  return part->phase() == internal::Part::COMMITTED ? "" : "has not committed its part";
}

v1::Model::State StateOf(const Load& load, const Fleet& fleet) {
  switch (load.phase()) {
    case Load::Phase::kWaiting:
      return v1::Model::WAITING;
    case Load::Phase::kStaging:
      return v1::Model::LOADING;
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

}  // namespace

bool IsWhole(const Load& load, const Fleet& fleet) {
  return load.phase() == Load::Phase::kResident &&
         std::ranges::all_of(load.record().workers(), [&](const std::string& worker) {
           return Defect(load, fleet, worker).empty();
         });
}

v1::Model ViewOf(const Load& load, const Fleet& fleet) {
  v1::Model model;
  model.set_name(load.request().name());
  model.set_version(load.record().version());
  model.set_checkpoint(load.request().spec().checkpoint());
  model.set_state(StateOf(load, fleet));
  if (!load.outcome().ok()) *model.mutable_error() = ToError(load.outcome());
  for (const v1::HostReport& host : load.report().hosts()) {
    model.set_total_bytes(model.total_bytes() + host.storage_bytes());
  }
  std::vector<std::string> defects;
  for (const std::string& worker : load.record().workers()) {
    v1::Model::Host& host = *model.add_hosts();
    host.set_worker_id(worker);
    if (const std::string_view defect = Defect(load, fleet, worker);
        model.state() == v1::Model::INCOMPLETE && !defect.empty()) {
      defects.push_back(absl::StrCat(fleet.LabelOf(worker), " ", defect));
    }
    const Member* member = fleet.FindConnected(worker);
    const internal::Part* part = member == nullptr ? nullptr : member->PartOf(load.record().id());
    if (part == nullptr) continue;
    host.set_bytes(std::reduce(part->device_bytes().begin(), part->device_bytes().end()));
    host.set_clients(part->clients());
    host.set_dirty(part->dirty());
    model.set_done_bytes(model.done_bytes() + part->done_bytes());
  }
  if (model.state() == v1::Model::READY) model.set_total_bytes(model.done_bytes());
  model.set_detail(ListSome(defects));
  return model;
}

}  // namespace weightlift
