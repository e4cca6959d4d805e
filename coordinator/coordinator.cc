#include "coordinator/coordinator.h"

#include <algorithm>
#include <utility>

#include "coordinator/admission.h"
#include "loader/base/status.h"
#include "loader/plan/spec.h"

namespace weightlift {

absl::StatusOr<uint64_t> Coordinator::Submit(const v1::LoadRequest& request, absl::Time now) {
  WL_RETURN_IF_ERROR(CheckSpec(request.spec()));
  const uint64_t id = loads_.size() + 1;
  internal::LoadRecord record;
  record.set_id(id);
  *record.mutable_request() = request;
  loads_.try_emplace(id, fleet_, timeouts_, std::move(record), now);
  return id;
}

void Coordinator::Abort(uint64_t load, absl::Status cause, absl::Time now) {
  loads_.at(load).Release(std::move(cause), now);
}

void Coordinator::Receive(const std::string& worker, internal::WorkerMessage message,
                          absl::Time now) {
  if (message.has_state()) fleet_.Update(std::move(*message.mutable_state()));
  if (message.has_scanned()) {
    loads_.at(message.scanned().load()).Receive(worker, message.scanned(), now);
  }
  if (message.has_staged()) {
    loads_.at(message.staged().load()).Receive(worker, message.staged(), now);
  }
}

std::vector<Outgoing> Coordinator::Advance(absl::Time now) {
  for (auto& [id, load] : loads_) {
    Load::Phase before = load.phase();
    do {
      before = load.phase();
      Step(load, now);
      load.Advance(now);
    } while (load.phase() != before);
  }
  return fleet_.TakeOutbox();
}

void Coordinator::Step(Load& load, absl::Time now) {
  const auto& workers = load.request().workers();
  switch (load.phase()) {
    case Load::Phase::kWaiting:
      if (std::ranges::all_of(workers,
                              [&](const auto& id) { return fleet_.Find(id) != nullptr; })) {
        load.Start({workers.begin(), workers.end()}, 1, workers.size() > 1, now);
      }
      return;
    case Load::Phase::kPlanned:
      if (absl::Status fit = CheckFit(load.report(), fleet_, {}); !fit.ok()) {
        return load.Release(std::move(fit), now);
      }
      return load.Admit({}, now);
    case Load::Phase::kPrepared:
      return load.Stage(now);
    default:
      return;
  }
}

const Load* Coordinator::Find(uint64_t load) const {
  const auto found = loads_.find(load);
  return found == loads_.end() ? nullptr : &found->second;
}

}  // namespace weightlift
