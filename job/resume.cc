#include "job/resume.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"

namespace weightlift {
namespace {

absl::Status LoadOwnShards(Job job, WorkerRuntime& runtime, const internal::LoadRecord& loaded,
                           const internal::WorkerState& state) {
  if (std::cmp_greater_equal(state.host_index(), loaded.hosts_size())) {
    return absl::FailedPreconditionError("its load has no host with this index");
  }
  const uint32_t devices = loaded.hosts(static_cast<int>(state.host_index())).devices();
  if (std::cmp_not_equal(devices, state.devices_size())) {
    return absl::FailedPreconditionError(absl::StrCat("this host had ", Count(devices, "device"),
                                                      ", and now has ", state.devices_size()));
  }
  job.record = loaded;
  job.record.set_only_host(state.host_index());
  job.record.clear_workers();
  v1::LoadRequest& request = *job.record.mutable_request();
  request.clear_workers();
  request.add_workers(runtime.worker_id());
  request.mutable_spec()->set_strategy("local");
  request.mutable_spec()->clear_digest();
  request.mutable_spec()->clear_trace();
  job.restarts = {};
  job.monitor = nullptr;
  runtime.worker().Reconnected();
  InProcessChannel channel;
  return RunJob(job, runtime, channel).status;
}

}  // namespace

absl::Status ResumeLoad(Job job, WorkerRuntime& runtime, const internal::LoadRecord& loaded,
                        const std::function<void()>& on_start) {
  runtime.worker().Reconnected();
  const internal::WorkerState state = runtime.worker().Collect(SteadyNow()).front().state();
  const auto task =
      std::ranges::find(state.load_tasks(), loaded.id(), &internal::LoadTaskState::load);
  if (task != state.load_tasks().end()) {
    if (task->phase() == internal::LoadTaskState::COMMITTED) return absl::OkStatus();
    return Annotate(absl::AbortedError("this host's shards are not committed"), state.label());
  }
  on_start();
  absl::Status status = LoadOwnShards(std::move(job), runtime, loaded, state);
  if (status.ok() || absl::IsCancelled(status)) return status;
  return {status.code(), absl::StrCat(state.label(), " cannot rejoin the running job: ",
                                      status.message(), "; restart all of its hosts")};
}

}  // namespace weightlift
