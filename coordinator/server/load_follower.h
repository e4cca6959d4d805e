// What a client that follows a load is told.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/coordinator.h"

namespace weightlift {

// Whether the load is over and the versions that it displaced are released, so that a client who is
// told the result finds their memory free.
bool IsSettled(const LoadEntry& entry, const Registry& registry);

// One client's events of a load, as coordinator.proto describes them. They are made one at a time,
// so a client that does not read holds just one. Not thread-safe.
class LoadFollower {
 public:
  explicit LoadFollower(Coordinator::Ticket ticket) : ticket_(std::move(ticket)) {}

  // Looks for news. Call it once Next has given all that there was.
  void Update(const Coordinator& coordinator, absl::Time now);
  // It does not use the coordinator.
  std::optional<v1::LoadEvent> Next();

  // The load's result, once the last event has been made.
  const std::optional<absl::Status>& result() const { return result_; }

 private:
  Coordinator::Ticket ticket_;
  std::optional<Load::Phase> seen_;
  absl::Time next_look_ = absl::InfinitePast();
  std::string sent_;
  // The plan is sent again once its strategy is chosen, which may bring warnings.
  std::optional<std::string> sent_strategy_;
  std::optional<absl::Status> result_;

  // What Next has yet to give, in this order.
  std::shared_ptr<const Digests> digests_;
  Digests::Cursor next_shard_;
  std::deque<std::shared_ptr<const v1::Timeline>> timelines_;
  std::optional<v1::LoadEvent> state_;
};

}  // namespace weightlift
