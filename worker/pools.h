// The devices and the memory pools in a worker's state.
#pragma once

#include <cstdint>

#include "weightlift/internal/control.pb.h"
#include "worker/load/host_shards.h"

namespace weightlift {

// Adds the host's devices, and the pools that they and staging draw on, as they are now.
void AddPools(const Host& host, internal::WorkerState& state);

// After AddPools. `promised` has an entry for each device.
void AddPromises(const Footprint& promised, internal::WorkerState& state);

// Gives each device one more pool: what the state's load tasks leave of `limit`. It comes last,
// since the tasks' bytes already include what is promised.
void AddLimitPools(uint64_t limit, internal::WorkerState& state);

}  // namespace weightlift
