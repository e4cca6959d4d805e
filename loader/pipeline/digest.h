#pragma once

#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "loader/pipeline/progress.h"
#include "loader/pipeline/weights.h"

namespace weightlift {

// Reads every shard back from its device. Returns their SHA-256 digests end to end, by device and
// then by target.
absl::StatusOr<std::string> DigestShards(const Weights& weights, Progress& progress,
                                         const std::stop_token& stop);

}  // namespace weightlift
