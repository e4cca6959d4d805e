#pragma once

#include "monitor/monitor.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

// What the worker's load tasks hold on each of its devices.
inline DeviceUses DeviceUsesOf(const internal::WorkerState& worker) {
  DeviceUses uses;
  for (int i = 0; i < worker.devices_size(); ++i) {
    DeviceUse& use = uses[worker.devices(i).name()];
    for (const internal::LoadTaskState& load_task : worker.load_tasks()) {
      if (i >= load_task.device_bytes_size()) continue;
      const bool committed = load_task.phase() >= internal::LoadTaskState::COMMITTED;
      (committed ? use.resident_bytes : use.reserved_bytes) += load_task.device_bytes(i);
    }
  }
  return uses;
}

}  // namespace weightlift
