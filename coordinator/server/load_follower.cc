#include "coordinator/server/load_follower.h"

#include <algorithm>
#include <utility>

#include "coordinator/load/model_view.h"

namespace weightlift {
namespace {

constexpr absl::Duration kProgressInterval = absl::Milliseconds(100);
constexpr size_t kShardBytesPerEvent = 512 * kKiB;

}  // namespace

bool IsSettled(const LoadEntry& entry, const Registry& registry) {
  using enum Load::Phase;
  if (entry.load.phase() != kResident && entry.load.phase() != kEnded) return false;
  return std::ranges::none_of(registry.Named(entry.name()),
                              [](const auto& other) { return other->load.phase() == kReleasing; });
}

void LoadFollower::Update(const Coordinator& coordinator, absl::Time now) {
  if (ticket_->same_as != nullptr) ticket_ = Coordinator::Ticket(ticket_->same_as);
  const Load& load = ticket_->load;
  const bool settled = IsSettled(*ticket_, coordinator.registry());
  if (std::exchange(seen_, load.phase()) == load.phase() && !settled && now < next_look_) return;
  next_look_ = now + kProgressInterval;

  v1::Model model = ViewOf(*ticket_, coordinator.fleet());
  // READY is the last word, so it waits for the digests and the versions that it displaced.
  if (!settled && load.phase() == Load::Phase::kResident) model.set_state(v1::Model::COMMITTING);
  const std::string before = std::exchange(sent_, model.SerializeAsString());
  if (!load.report().hosts().empty() && (sent_strategy_ != load.report().strategy() || settled)) {
    sent_strategy_ = load.report().strategy();
    *model.mutable_report() = load.report();
  }
  if (model.state() == v1::Model::READY) digests_ = load.digests();
  if (settled) {
    const Timelines timelines = load.timelines();
    timelines_.assign(timelines.begin(), timelines.end());
    result_ = ResultOf(model);
  }
  if (settled || model.has_report() || sent_ != before)
    *state_.emplace().mutable_model() = std::move(model);
}

std::optional<v1::LoadEvent> LoadFollower::Next() {
  v1::LoadEvent event;
  if (digests_ != nullptr) {
    size_t bytes = 0;
    digests_->ForEach(
        [&](const v1::ShardReport& shard) {
          return (bytes += (*event.add_shards() = shard).ByteSizeLong()) < kShardBytesPerEvent;
        },
        next_shard_);
    if (bytes > 0) return event;
    digests_ = nullptr;
  }
  if (timelines_.empty()) return std::exchange(state_, std::nullopt);
  *event.mutable_timeline() = *timelines_.front();
  timelines_.pop_front();
  return event;
}

}  // namespace weightlift
