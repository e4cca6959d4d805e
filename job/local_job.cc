#include "job/local_job.h"

#include <utility>

namespace weightlift {

JobResult RunLocalJob(Job job, Devices devices, const std::stop_token& stop,
                      const std::function<void(const absl::Status&)>& on_end) {
  const Waker waker;
  const std::stop_callback on_stop(stop, [&] { waker.Wake(); });
  WorkerRuntime runtime(std::move(devices), nullptr,
                        {.host = {.worker_id = "0"}, .pools_lifetime = kPoolsLifetimeOfOneLoad},
                        waker);
  job.should_stop = [&] { return stop.stop_requested(); };
  job.record.mutable_request()->add_workers(runtime.worker_id());
  // The worker goes right after, and no other could report a change.
  job.timeouts.release = job.timeouts.news = absl::ZeroDuration();
  InProcessChannel channel;
  JobResult result = RunJob(job, runtime, channel);
  if (on_end != nullptr) on_end(result.status);
  return result;
}

}  // namespace weightlift
