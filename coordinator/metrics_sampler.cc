#include "coordinator/metrics_sampler.h"

#include <string>

#include "absl/strings/ascii.h"
#include "coordinator/load/model_view.h"
#include "loader/storage/address.h"
#include "monitor/device_use.h"

namespace weightlift {
namespace {

constexpr absl::Duration kSnapshotInterval = absl::Milliseconds(250);

std::string StateLabel(int state) { return absl::AsciiStrToLower(v1::Model::State_Name(state)); }

void CountWorkers(const Fleet& fleet, FleetSnapshot& snapshot) {
  snapshot.workers_by_state = {{"ready", 0}, {"draining", 0}, {"disconnected", 0}};
  for (const auto& [id, member] : fleet.members()) {
    if (member.connected()) {
      ++snapshot.workers_by_state[member.state.draining() ? "draining" : "ready"];
      snapshot.workers[id] = DeviceUsesOf(member.state);
    } else {
      ++snapshot.workers_by_state["disconnected"];
    }
  }
}

void CountModel(const LoadEntry& entry, const Fleet& fleet, FleetSnapshot& snapshot) {
  const v1::Model view = ViewOf(entry, fleet);
  snapshot.running_loads += entry.running() ? 1 : 0;
  ++snapshot.versions_by_state[StateLabel(view.state())];
  FleetSnapshot::Model& model = snapshot.models[entry.name()];
  model.ready = model.ready || view.state() == v1::Model::READY;
  for (const v1::Model::Host& host : view.hosts()) model.bytes += host.bytes();
  entry.load.ForEachReservation([&](const v1::HostReport& host) {
    const auto worker = snapshot.workers.find(host.worker_id());
    if (worker == snapshot.workers.end()) return;
    for (const v1::DeviceReport& device : host.devices()) {
      worker->second[device.name()].reserved_bytes += device.bytes();
    }
  });
}

FleetSnapshot TakeSnapshot(const Coordinator& coordinator) {
  FleetSnapshot snapshot;
  CountWorkers(coordinator.fleet(), snapshot);
  for (int state = v1::Model::WAITING; state <= v1::Model::State_MAX; ++state) {
    snapshot.versions_by_state[StateLabel(state)] = 0;
  }
  for (const auto& [id, entry] : coordinator.registry().all()) {
    if (entry->name().empty() || entry->same_as != nullptr) continue;
    if (IsListed(*entry, coordinator.fleet())) CountModel(*entry, coordinator.fleet(), snapshot);
  }
  return snapshot;
}

LoadOutcome OutcomeOf(const LoadEntry& entry) {
  if (entry.was_whole) return LoadOutcome::kSucceeded;
  const absl::Status& outcome = entry.load.outcome();
  // Released with no error, it was unloaded or superseded during its commit.
  const bool called_off = !entry.live() && (outcome.ok() || absl::IsCancelled(outcome));
  return called_off ? LoadOutcome::kCancelled : LoadOutcome::kFailed;
}

}  // namespace

void MetricsSampler::Update(absl::Time now) {
  if (!CountEndedLoads() && now < due_) return;
  due_ = now + kSnapshotInterval;
  monitor_.ObserveSnapshot(TakeSnapshot(coordinator_));
}

bool MetricsSampler::CountEndedLoads() {
  const Registry& registry = coordinator_.registry();
  for (const auto& [id, entry] : registry.all()) loads_.try_emplace(id, entry);
  bool any = false;
  for (auto& [id, entry] : loads_) {
    if (entry == nullptr || entry->running()) continue;
    // Counts neither dry runs nor what an earlier coordinator loaded.
    if (!entry->name().empty() && !entry->recovered && entry->same_as == nullptr) {
      uint64_t replaced = 0;
      for (const Rank& rank : entry->load.ranks()) replaced += rank.predecessors;
      monitor_.ObserveLoad({.outcome = OutcomeOf(*entry),
                            .report = entry->load.report(),
                            .remote = IsAddress(entry->load.request().spec().checkpoint()),
                            .replaced_workers = replaced});
      any = true;
    }
    entry = nullptr;
  }
  std::erase_if(loads_, [&](const auto& load) { return registry.Find(load.first) == nullptr; });
  return any;
}

}  // namespace weightlift
