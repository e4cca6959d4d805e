// What a coordinator and a worker tell the server of their process's metrics and probes.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace weightlift {
namespace internal {
class WorkerMessage;
}
namespace v1 {
class Report;
}

// kJob is the caller of a coordinator or a worker that exist for one load.
enum class MonitorRole : uint8_t { kCoordinator, kWorker, kJob };

// The memory that loads take on one device.
struct DeviceUse {
  // Held by committed versions, until they are freed.
  uint64_t resident_bytes = 0;
  // Set aside for loads that have yet to commit.
  uint64_t reserved_bytes = 0;
};
// By the device's name.
using DeviceUses = std::map<std::string, DeviceUse>;

// A coordinator's workers, loads and models at one moment.
struct FleetSnapshot {
  // The memory and readiness of one model name.
  struct Model {
    uint64_t bytes = 0;
    bool ready = false;
  };
  uint64_t running_loads = 0;
  std::map<std::string, uint64_t> workers_by_state;
  std::map<std::string, uint64_t> versions_by_state;
  // The workers that are connected, by id.
  std::map<std::string, DeviceUses> workers;
  // By name, with all versions together.
  std::map<std::string, Model> models;
};

enum class LoadOutcome : uint8_t { kSucceeded, kFailed, kCancelled };

// The outcome and the measurements of a load that is over.
struct EndedLoad {
  LoadOutcome outcome = LoadOutcome::kFailed;
  // Only looked at if the load succeeded.
  const v1::Report& report;
  // Its checkpoint is at an address. A report counts such reads as buffered.
  bool remote = false;
  uint64_t replaced_workers = 0;
};

// The sink for a process's metrics and health. StartMonitor makes the one for a process.
// Thread-safe. It is told things and never asks, so no call waits for a client, and no client for a
// load. A role's metrics show from its first observation.
class Monitor {
 public:
  virtual ~Monitor() = default;

  // /readyz follows the role that the monitor was started for, and ignores the others. `why_not`
  // is served to anyone, and is empty for ready.
  virtual void SetReadiness(MonitorRole role, std::string why_not) = 0;

  // /healthz fails once the role's main loop has not turned for a while. absl::InfiniteFuture()
  // excuses it until the next call: it has ended, or waits for another process.
  virtual void NoteTurn(MonitorRole role, absl::Time when) = 0;

  // Takes each message that the worker has for its coordinator, sent or not.
  virtual void ObserveWorker(const internal::WorkerMessage& message) = 0;
  virtual void ObserveConnection(bool registered) = 0;

  virtual void ObserveSnapshot(FleetSnapshot snapshot) = 0;
  // Once for each load.
  virtual void ObserveLoad(const EndedLoad& load) = 0;
};

}  // namespace weightlift
