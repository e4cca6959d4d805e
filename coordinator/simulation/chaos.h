#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

// Runs random requests against a SimulatedCluster under delay, loss, duplication, cut links, failed
// reads, lost blocks, missing or differing files, senders that are slow, hung or paused, and
// restarts of anyone; then lets it heal. Returns the first rule that was broken, and adds what
// happened to `counts`.
//
// At every step:
// - a model is ready only if every host really holds its shards, committed;
// - no host commits before all have staged;
// - no host reads a file that is not known to be the one that was scanned;
// - no host allocates more than it has;
// - a model that was ready is dropped only by an unload, a replace or a complete later version.
// Once healed:
// - no load, reservation or peer transfer is left, and a commit any host saw is finished on all;
// - after unloading what is listed, no host holds a byte, and a load of all their memory fits.
//
// `sabotage` may change each command on its way, to show that the rules can be broken.
absl::Status RunChaos(uint64_t seed, std::map<std::string, int>& counts,
                      const std::function<void(internal::Command&)>& sabotage = nullptr);

}  // namespace weightlift
