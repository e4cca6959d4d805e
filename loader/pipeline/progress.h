#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "loader/diagnosis/recorder.h"

namespace weightlift {

// The progress counters of a load. Its threads count them up, and any thread may read them.
struct Progress {
  // Towards HostPlan::storage_bytes or, in an exchange, towards the shards' bytes.
  std::atomic<uint64_t> bytes = 0;
  // Rises with any work at all, so that a slow load can be told from a stalled one.
  std::atomic<uint64_t> steps = 0;
  // Where the time goes.
  const std::shared_ptr<Recorder> recorder = std::make_shared<Recorder>();
};

}  // namespace weightlift
