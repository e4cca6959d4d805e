#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "loader/pipeline/weights.h"
#include "worker/exchange/block_source.h"

namespace weightlift {

// A callback that copies from resident weights, given the address of each device's region.
using WeightsUse = absl::FunctionRef<absl::Status(std::span<const Address> regions)>;

// This worker's resident weights, as a source for another load.
struct SourcePeer {
  // This worker's rank in the resident load.
  uint32_t host = 0;
  // For the plan, the placement and the devices.
  std::shared_ptr<const Weights> weights;
  // Calls its argument. OK only if the weights were as loaded from start to end. Thread-safe.
  std::function<absl::Status(WeightsUse)> read;
};

// Blocks from weights that this worker holds, for the source ids that it is a holder of.
std::shared_ptr<BlockSource> NewResidentSource(SourcePeer source_peer);

}  // namespace weightlift
