#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

// One worker, as the coordinator knows it.
struct Member {
  // The latest state that it reported.
  internal::WorkerState state;
  // Orders the states of all workers by arrival.
  uint64_t arrival = 0;
  // When that state came, not counting pauses of the coordinator.
  absl::Time heard;
  // When its connection ended, unless it has one.
  std::optional<absl::Time> lost;

  bool connected() const { return !lost.has_value(); }
  absl::Duration LostFor(absl::Time now) const { return now - lost.value_or(now); }
  // Both are null if the worker has none for that load.
  const internal::LoadTaskState* LoadTaskOf(uint64_t load) const;
  const internal::PeerTransferState* PeerTransferTo(uint64_t load) const;
};

// A command, and the worker to send it to.
struct Outgoing {
  std::string worker;
  // Shared, since one command with a large manifest goes to many workers.
  std::shared_ptr<const internal::Command> command;
};

// The coordinator's membership table: the workers as last heard of, and the commands that are due
// for them.
class Fleet {
 public:
  // Ignores a state that is older than the one held.
  void Update(internal::WorkerState state, absl::Time now);
  // Discounts a pause of the coordinator, during which no worker could be heard.
  void DiscountPause(absl::Duration pause, absl::Time now);
  void Disconnect(const std::string& id, absl::Time now);
  void Forget(const std::string& id) { members_.erase(id); }

  const std::map<std::string, Member>& members() const { return members_; }
  // Null for a worker that was never heard of.
  const Member* Find(const std::string& id) const;
  // Null too if it is not connected.
  const Member* FindConnected(const std::string& id) const;
  // Null unless the worker is connected and has a task of that load.
  const internal::LoadTaskState* LoadTaskOn(const std::string& id, uint64_t load) const;
  // The worker's name in messages to the user.
  std::string LabelOf(const std::string& id) const;

  void Send(const std::string& id, std::shared_ptr<const internal::Command> command) {
    outbox_.push_back({id, std::move(command)});
  }
  std::vector<Outgoing> TakeOutbox() { return std::exchange(outbox_, {}); }

 private:
  std::map<std::string, Member> members_;
  uint64_t arrivals_ = 0;
  std::vector<Outgoing> outbox_;
};

}  // namespace weightlift
