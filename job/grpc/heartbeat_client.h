#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string_view>
#include <thread>

#include "absl/status/statusor.h"
#include "base/waker.h"
#include "job/grpc/heartbeat_rpc.h"
#include "job/grpc/host_role.h"
#include "monitor/monitor.h"

namespace weightlift {

// A host's side of one_shot.proto: a thread that calls host 0, through any restarts of it, until
// the load is over. After that it goes on only to keep the host's index. Thread-safe.
class HeartbeatClient {
 public:
  // What host 0 has said so far.
  struct News {
    // The process that last asked for this host's worker, or 0, and how often any has asked.
    uint64_t coordinator = 0;
    uint64_t invitations = 0;
    std::optional<absl::StatusOr<internal::LoadRecord>> outcome;
  };

  // All outlive it. It wakes `waker` on news. `monitor` may be null.
  HeartbeatClient(const HostRole& role, const Waker& waker, Monitor* monitor,
                  std::function<void(std::string_view)> log);

  News news() const;

 private:
  void Run(const std::stop_token& stop);
  absl::StatusOr<internal::LoadRecord> AwaitOutcome(const std::stop_token& stop);
  void NoteInvitation(uint64_t coordinator);
  void KeepIndex(const internal::LoadRecord& loaded, const std::stop_token& stop);
  void LookForOtherHostZero(const std::stop_token& stop);

  const HostRole& role_;
  const Waker& waker_;
  Monitor* const monitor_;
  const std::function<void(std::string_view)> log_;
  OneShotClient client_{role_.dialed};
  internal::HeartbeatRequest heartbeat_ = role_.heartbeat;

  mutable std::mutex mutex_;
  News news_;
  absl::Status other_host_zero_;

  // Last: they use all of the above.
  std::jthread lookout_;
  std::jthread thread_;
};

}  // namespace weightlift
