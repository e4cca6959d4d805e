#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>

#include "absl/status/statusor.h"
#include "base/waker.h"
#include "cli/one_shot_setup.h"
#include "job/grpc/heartbeat_rpc.h"
#include "monitor/monitor.h"
#include "worker/worker.h"

namespace weightlift {

// A host's dealings with host 0, through any restarts of it. It lends the worker to the coordinator
// until the load is over. After that it only keeps the host's index, so that nothing from the
// network can touch the weights.
class HeartbeatClient {
 public:
  // All outlive it. The worker wakes `worker_waker`, and this wakes `on_outcome`. `monitor` may be
  // null.
  HeartbeatClient(const HostRole& role, Worker& worker, const Waker& worker_waker,
                  const Waker& on_outcome, Monitor* monitor);

  // Once there is one, the worker is the caller's again.
  std::optional<absl::StatusOr<internal::LoadRecord>> outcome() const;

 private:
  void Run(const std::stop_token& stop);
  absl::StatusOr<internal::LoadRecord> AwaitOutcome(const std::stop_token& stop);
  void KeepLinked(uint64_t coordinator);
  void KeepIndex(const internal::LoadRecord& loaded, const std::stop_token& stop);
  void LookForOtherHostZero(const std::stop_token& stop);
  void Publish(absl::StatusOr<internal::LoadRecord> outcome);

  const HostRole& role_;
  Worker& worker_;
  const Waker& worker_waker_;
  const Waker& on_outcome_;
  Monitor* const monitor_;
  OneShotClient client_{role_.dialed};
  internal::HeartbeatRequest heartbeat_ = role_.heartbeat;

  mutable std::mutex mutex_;
  std::optional<absl::StatusOr<internal::LoadRecord>> outcome_;
  absl::Status other_host_zero_;

  uint64_t linked_to_ = 0;
  std::atomic<bool> linked_ = false;
  // Last: they use all of the above.
  std::jthread link_;
  std::jthread lookout_;
  std::jthread thread_;
};

}  // namespace weightlift
