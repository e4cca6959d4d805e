#include "coordinator/simulation/fault_injector.h"

#include <utility>

namespace weightlift {

FaultInjector::FaultInjector(SimulatedCluster& cluster)
    : cluster_(cluster), harshness_(cluster.Chance(0.5) ? 1 : 0.1) {
  cluster_.network_faults = {.loss = 0.1 * static_cast<double>(cluster_.Below(3)),
                             .duplication = 0.1,
                             .longest_delay = absl::Milliseconds(200 * cluster_.Below(4)),
                             .block_loss = cluster_.Chance(0.3) ? 0.1 : 0};
  const bool shared_storage = cluster_.Chance(0.5);
  const bool copies = cluster_.Chance(0.5);
  const bool few_holders = cluster_.Chance(0.6);
  for (SimulatedCluster::Host& host : cluster_.hosts()) {
    host.worker.machine.shared_storage = shared_storage;
    host.worker.machine.pace.blocks = cluster_.Chance(0.15) ? 1 : 8;
    if (cluster_.Chance(0.4)) host.worker.machine.pace.messages = cluster_.Chance(0.2) ? 0.5 : 0.05;
    if (cluster_.Chance(0.3)) host.worker.machine.name = "shared";
    for (ModelFile& file : host.worker.machine.files) {
      if (!copies || cluster_.Chance(0.3)) continue;
      file = {.present = cluster_.Chance(few_holders ? 0.3 : 0.8),
              .identity = 1 + cluster_.Below(UINT32_MAX),
              .content = cluster_.Chance(0.1) ? 1U : 0U};
    }
  }
}

void FaultInjector::Disturb(bool committing) {
  if (cluster_.Chance(committing ? 0.15 : 0.004 * harshness_)) {
    cluster_.RestartCoordinator();
    Note("coordinator restarted");
  }
  const int index = static_cast<int>(cluster_.Below(cluster_.hosts().size()));
  SimulatedCluster::Host& host = cluster_.hosts()[index];
  if (cluster_.Chance(0.005)) {
    cluster_.RestartWorker(index);
    Note("worker restarted");
  }
  if (cluster_.Chance(0.015)) cluster_.Disconnect(index);
  // A host that is paused as well stays away for long enough to lose its rank.
  if (!host.paused && cluster_.Chance(0.5)) cluster_.Connect(index);
  for (bool* fault : {&host.stuck, &host.paused, &host.cut_off, &host.worker.machine.pace.hung}) {
    if (cluster_.Chance(*fault ? 0.05 : 0.002)) *fault = !*fault;
  }
  if (host.paused && cluster_.Chance(0.1)) cluster_.Disconnect(index);
  if (cluster_.Chance(0.03 * harshness_) && host.worker.Fail(absl::DataLossError("bad"))) {
    Note("read failed");
  }
  if (cluster_.Chance(0.03) && host.worker.Attach(cluster_.Chance(0.3))) Note("attached");
  if (cluster_.Chance(0.05)) host.worker.DetachAll();
}

void FaultInjector::Heal() {
  cluster_.network_faults = {};
  for (int index = 0; std::cmp_less(index, cluster_.hosts().size()); ++index) {
    SimulatedCluster::Host& host = cluster_.hosts()[index];
    host.stuck = host.paused = host.cut_off = host.worker.machine.pace.hung = false;
    host.worker.machine.pace.messages = ModelSender::Pace().messages;
    cluster_.Connect(index);
  }
}

}  // namespace weightlift
