#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "job/grpc/host_role.h"
#include "job/grpc/leader_end.h"
#include "job/grpc/membership.h"
#include "weightlift/internal/one_shot.grpc.pb.h"

namespace weightlift {

// Host 0's side of one_shot.proto. It gives each index to one process, and tells every host that
// calls how the load has ended. Thread-safe.
class HeartbeatService final : public internal::OneShot::CallbackService {
 public:
  // The first two outlive it. `warn` is told of hosts that are refused, from any thread.
  HeartbeatService(const HostRole& role, LeaderEnd& leader,
                   std::function<void(std::string_view)> warn)
      : role_(role), leader_(leader), warn_(std::move(warn)) {}

  // The first outcome stands. A host that says that a predecessor of this service has succeeded
  // gives one too.
  void Conclude(const internal::Outcome& outcome);

  // Whether there is an outcome that a host has yet to learn. Those that seem gone count only with
  // `absent_too`.
  bool HasUninformed(bool absent_too);

  grpc::ServerUnaryReactor* Heartbeat(grpc::CallbackServerContext* call,
                                      const internal::HeartbeatRequest* caller,
                                      internal::HeartbeatResponse* response) override;

 private:
  // A call that is held until there is news, or its time is up.
  struct Call {
    grpc::CallbackServerContext* context;
    const internal::HeartbeatRequest* caller;
    internal::HeartbeatResponse* response;
    grpc::ServerUnaryReactor* reactor;
    absl::Time due;
  };

  // The call's status, unless it is held.
  std::optional<absl::Status> Take(const Call& call);
  void AnswerHeldCalls(const std::stop_token& stop);
  // A host that restarts reads what the record says, so a caller must not get to choose that.
  bool IsOwnLoad(const internal::LoadRecord& record) const;

  // These need the lock.
  void Fill(const Call& call) const;
  void Settle(absl::StatusOr<internal::LoadRecord> outcome);
  void NoteRefusal(uint32_t index, const absl::Status& refusal);
  // A host that was refused is the likely reason why one is missing.
  absl::Status WithRefusals(const absl::Status& error) const;

  const HostRole& role_;
  LeaderEnd& leader_;
  const std::function<void(std::string_view)> warn_;
  std::mutex mutex_;
  std::condition_variable_any concluded_;
  Membership membership_{static_cast<uint32_t>(role_.request.workers_size()), role_.heartbeat};
  std::map<uint32_t, std::string> refusals_;  // The latest for each index.
  std::optional<absl::StatusOr<internal::LoadRecord>> outcome_;
  std::list<Call> held_;
  // Last: it uses all of the above.
  std::jthread thread_{std::bind_front(&HeartbeatService::AnswerHeldCalls, this)};
};

}  // namespace weightlift
