// The live tensors that Python gives to a save or to a publisher.
#pragma once

#include "python/engine/glue.h"

#include <optional>
#include <string>
#include <vector>

#include "job/worker_runtime.h"
#include "loader/save/held_tensors.h"

namespace weightlift {

// A rank's tensors, with the name of the GPU that each box is on, or "".
struct GivenTensors {
  std::vector<LiveTensor> tensors;
  std::vector<std::string> devices;
};

// `list` is as in _engine.pyi. Nothing, with an exception set, if it is malformed.
std::optional<GivenTensors> TensorsOf(PyObject* list);

// Opens the GPUs, and has the views name them.
absl::StatusOr<Devices> OpenGpusOf(GivenTensors& given);

}  // namespace weightlift
