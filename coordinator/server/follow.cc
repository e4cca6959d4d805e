#include "coordinator/server/follow.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "base/status.h"
#include "coordinator/load/model_view.h"

namespace weightlift {
namespace {

using Phase = Load::Phase;

constexpr absl::Duration kProgressInterval = absl::Milliseconds(100);
constexpr size_t kShardBytesPerEvent = 512 * kKiB;

absl::Status Gone() { return absl::CancelledError("the client has gone"); }

// Whether the load is over and the versions that it displaced are released, so that a client who is
// told the result finds their memory free.
bool IsSettled(const LoadEntry& entry, const Registry& registry) {
  if (entry.load.phase() != Phase::kResident && entry.load.phase() != Phase::kEnded) return false;
  return std::ranges::none_of(registry.Named(entry.name()), [](const auto& other) {
    return other->load.phase() == Phase::kReleasing;
  });
}

absl::Status SendDigests(const Digests& digests,
                         absl::FunctionRef<bool(const v1::LoadEvent&)> send) {
  v1::LoadEvent event;
  size_t bytes = 0;
  bool heard = true;
  digests.ForEach([&](const v1::ShardReport& shard) {
    bytes += (*event.add_shards() = shard).ByteSizeLong();
    if (bytes < kShardBytesPerEvent) return true;
    bytes = 0;
    return heard = send(std::exchange(event, {}));
  });
  return heard && (bytes == 0 || send(event)) ? absl::OkStatus() : Gone();
}

}  // namespace

absl::Status StreamLoad(CoordinatorRuntime& runtime, Coordinator::Ticket ticket, IsGone is_gone,
                        absl::FunctionRef<bool(const v1::LoadEvent&)> send) {
  std::optional<Phase> seen;
  std::string sent;
  // The plan is sent again once its strategy is chosen, which may bring warnings.
  std::optional<std::string> sent_strategy;
  while (true) {
    bool settled = false;
    runtime.Await(kProgressInterval, [&](const Coordinator& coordinator) {
      return ticket->load.phase() != seen || IsSettled(*ticket, coordinator.registry());
    });
    v1::LoadEvent event;
    std::shared_ptr<const Digests> digests;
    Timelines timelines;
    bool changed = false;
    runtime.Look([&](const Coordinator& coordinator) {
      if (ticket->same_as != nullptr) ticket = Coordinator::Ticket(ticket->same_as);
      const Load& load = ticket->load;
      seen = load.phase();
      settled = IsSettled(*ticket, coordinator.registry());
      v1::Model& model = *event.mutable_model() = ViewOf(*ticket, coordinator.fleet());
      // READY is the last word, so it waits for the digests and the versions that it displaced.
      if (!settled && load.phase() == Phase::kResident) model.set_state(v1::Model::COMMITTING);
      const std::string before = std::exchange(sent, model.SerializeAsString());
      changed = settled || sent != before;
      if (!load.report().hosts().empty() &&
          (sent_strategy != load.report().strategy() || settled)) {
        sent_strategy = load.report().strategy();
        *model.mutable_report() = load.report();
        changed = true;
      }
      if (model.state() == v1::Model::READY) digests = load.digests();
      if (settled) timelines = load.timelines();
    });
    if (digests != nullptr) WL_RETURN_IF_ERROR(SendDigests(*digests, send));
    for (const std::shared_ptr<const v1::Timeline>& timeline : timelines) {
      v1::LoadEvent own;
      *own.mutable_timeline() = *timeline;
      if (!send(own)) return Gone();
    }
    if (is_gone() || (changed && !send(event))) return Gone();
    if (settled) return ResultOf(event.model());
  }
}

absl::StatusOr<v1::Model> AwaitEnd(CoordinatorRuntime& runtime, const Coordinator::Ticket& ticket,
                                   IsGone is_gone) {
  v1::Model model;
  while (!runtime.Await(kProgressInterval, [&](const Coordinator& coordinator) {
    if (!IsSettled(*ticket, coordinator.registry())) return false;
    model = ViewWithReport(*ticket, coordinator.fleet());
    return true;
  })) {
    if (!is_gone()) continue;
    runtime.Act(
        [&](Coordinator& coordinator, absl::Time now) { coordinator.AbandonPlan(ticket, now); });
    return Gone();
  }
  return model;
}

}  // namespace weightlift
