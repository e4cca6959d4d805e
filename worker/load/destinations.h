// Memory that a worker's own process has set aside for a load.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "loader/pipeline/weights.h"

namespace weightlift {

// A table by tensor, then by local device: where the shard goes, row-major.
using Destinations = absl::flat_hash_map<std::string, std::vector<Address>>;

// INVALID_ARGUMENT if a shard that is not empty has nowhere to go.
absl::StatusOr<Weights> BorrowDestinations(const HostPlan& plan, std::span<Device* const> devices,
                                           const Destinations& destinations);

}  // namespace weightlift
