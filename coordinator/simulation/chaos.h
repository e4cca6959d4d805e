#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status.h"

namespace weightlift {

// Runs random requests against a SimulatedCluster under delay, loss, duplication, cut links, failed
// reads and restarts of anyone; then lets it heal. Returns the first rule that was broken, and adds
// what happened to `counts`.
//
// At every step:
// - a model is ready only if every host really holds its part, committed;
// - no host commits before all have staged;
// - no host allocates more than it has;
// - a model that was ready is dropped only by an unload, a replace or a complete later version.
// Once healed:
// - nothing is running or reserved, and a commit that any host saw is finished on all;
// - after unloading what is listed, no host holds a byte, and a load of all their memory fits.
absl::Status RunChaos(uint64_t seed, std::map<std::string, int>& counts);

}  // namespace weightlift
