#pragma once

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace weightlift {

// The cores that this process may run on, within its affinity mask.
int UsableCores();

// Calls `body(i)` for every i below `count`, in rising order on up to `threads` threads, the
// caller's among them. No call starts after one has failed. Returns the error of the lowest i that
// failed, so the result does not depend on timing.
absl::Status ParallelFor(size_t count, int threads, absl::FunctionRef<absl::Status(size_t)> body);

}  // namespace weightlift
