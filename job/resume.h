#pragma once

#include <functional>

#include "absl/status/status.h"
#include "job/job.h"

namespace weightlift {

// Returns OK once the worker holds its committed shards of `loaded`, a load that has succeeded. If
// this host has restarted since, it calls `on_start` and reads them by itself, provided that the
// files are the very ones that the other hosts loaded. `job` is this host's side of that load.
absl::Status ResumeLoad(Job job, WorkerRuntime& runtime, const internal::LoadRecord& loaded,
                        const std::function<void()>& on_start);

}  // namespace weightlift
