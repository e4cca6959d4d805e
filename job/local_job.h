#pragma once

#include <functional>
#include <stop_token>

#include "job/job.h"

namespace weightlift {

// Runs a job whose one host is this process, on a worker of its own. It fills in the request's
// workers. Nothing is written to the destination after the return. `on_end`, if set, gets the
// outcome before the wait for the reads in flight, which may hang.
JobResult RunLocalJob(Job job, Devices devices, const std::stop_token& stop,
                      const std::function<void(const absl::Status&)>& on_end = nullptr);

}  // namespace weightlift
