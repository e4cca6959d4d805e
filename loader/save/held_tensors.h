// What one rank holds of a group's tensors.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/live/live_storage.h"

namespace weightlift {

// A tensor of which this rank holds any number of boxes.
struct LiveTensor {
  // A box and its memory.
  struct Box {
    Dims origin;
    LiveView view;
    // As in HeldTensors.
    uint64_t mesh = 0;
  };
  std::string name;
  std::string dtype;
  Dims shape;
  bool keeps_dtype = false;
  std::vector<Box> boxes;
};

// Adds their boxes to `live`, and returns the HeldTensors that say where.
absl::StatusOr<std::string> DescribeHeld(std::span<const LiveTensor> tensors, LiveStorage& live);

}  // namespace weightlift
