// One load, from start to end, by one host or many.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "coordinator/load/digests.h"
#include "coordinator/load/tracer.h"
#include "coordinator/timeouts.h"
#include "job/channel.h"
#include "job/worker_runtime.h"
#include "monitor/monitor.h"

namespace weightlift {

// What a job does when it loses a host.
struct RestartPolicy {
  // Whether a replacement may come for it. If not, the job fails at once.
  bool awaits_replacements = false;
  // How often the load starts at most, where a replacement cannot take over in mid-load.
  int attempts = 1;
};

// A load, as one of its hosts sees it.
struct Job {
  // This host's source and destination.
  LoadIo io;
  // Asked whenever the runtime's waker is woken. Once it is true this host leaves, and tells no
  // other.
  std::function<bool()> should_stop = [] { return false; };
  // May be null.
  Monitor* monitor = nullptr;

  // The rest count only on the leader.

  // The request, which lists the workers, and what the destination says of the plan. Its id is the
  // load's, and differs from that of any other load that these workers or transports have known.
  internal::LoadRecord record;
  // If set, the job starts from this manifest, which the host `scanner` has read.
  std::shared_ptr<const ScannedCheckpoint> scanned;
  uint32_t scanner = 0;
  Timeouts timeouts;
  RestartPolicy restarts;
  // These may be empty. They are called on the job's thread.
  std::function<void(const v1::Model&, const v1::Report&)> on_progress;
  std::function<void(const absl::Status& why)> on_restart;
};

// How a job has ended.
struct JobResult {
  // CANCELLED if this host was told to stop.
  absl::Status status;
  // After a success, the leader has these two. The others have them if the channel carries them.
  internal::LoadRecord record;
  v1::Report report;
  // On the leader, if the request asks for them. A failed load has timelines too.
  std::shared_ptr<const Digests> digests;
  Timelines timelines;
};

// Runs this host's side of a job on the calling thread: its worker and, on the leader, the
// coordinator. After a success the worker holds its shards. After a failure it may be writing to
// the destination until the runtime is destroyed.
JobResult RunJob(const Job& job, WorkerRuntime& runtime, Channel& channel);

}  // namespace weightlift
