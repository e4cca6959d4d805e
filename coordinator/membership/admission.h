// Admission control: whether a load fits in the workers' memory.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "coordinator/membership/fleet.h"
#include "weightlift/v1/report.pb.h"

namespace weightlift {

// Bytes by the key of their pool.
using PoolBytes = std::map<std::string, uint64_t>;

// 0 for a pool that is not there.
uint64_t BytesIn(const PoolBytes& bytes, const std::string& key);

// Adds what a host of a plan will take from each of its worker's pools.
void AddPlanned(const internal::WorkerState& worker, const v1::HostReport& host, PoolBytes& bytes);

// Adds what a load task holds.
void AddHeld(const internal::WorkerState& worker, const internal::LoadTaskState& load_task,
             PoolBytes& bytes);

// The adjustments to the pools' free memory when one load is admitted.
struct Ledger {
  // Admitted for other loads, and not yet allocated.
  PoolBytes reserved;
  // Held by the versions that the load will drop before it allocates.
  PoolBytes replaced;
};

// What a load could take from each pool of the connected workers.
PoolBytes Available(const Fleet& fleet, const Ledger& ledger);

// RESOURCE_EXHAUSTED, with host, device and shortfall, unless every pool can give `plan` its bytes.
// Workers that share a pool are counted together. The plan's hosts are all in the fleet.
absl::Status CheckFit(const v1::Report& plan, const Fleet& fleet, const Ledger& ledger);

}  // namespace weightlift
