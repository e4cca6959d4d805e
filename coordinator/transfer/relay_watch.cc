#include "coordinator/transfer/relay_watch.h"

#include <algorithm>
#include <utility>

#include "coordinator/timeouts.h"

namespace weightlift {
namespace {

constexpr int kTimesTheMedian = 4;
// A relay's pace is that of about so many chunks.
constexpr int64_t kRecentChunks = 8;
// So many share its links, and may all be about to end.
constexpr int64_t kChunksAtOnce = 4;

}  // namespace

uint64_t RelayBacklog(const internal::ExchangeState* state) {
  if (state == nullptr) return 0;
  return state->relays_taken() - std::min(state->relays_taken(), state->relays_ended());
}

bool RelayWatch::Observe(ExchangeStates states, bool steady, absl::Time now) {
  const absl::Duration elapsed = now - std::exchange(observed_, now);
  if (!steady || elapsed <= absl::ZeroDuration() || elapsed > kLongPause) return false;
  // The least that a chunk takes each relay that is behind, and the most that it takes any.
  std::vector<std::pair<uint32_t, absl::Duration>> suspects;
  std::vector<absl::Duration> paces;
  for (uint32_t host = 0; host < relays_.size(); ++host) {
    Relay& relay = relays_[host];
    if (states[host] == nullptr || states[host]->relays_taken() == 0 || relay.slow) continue;
    const auto backlog = static_cast<int64_t>(RelayBacklog(states[host]));
    const auto ended = static_cast<int64_t>(states[host]->relays_ended() - relay.ended_before);
    if (backlog > 0) relay.busy += elapsed;
    const absl::Duration pace = relay.busy / std::max<int64_t>(ended, 1);
    paces.push_back(std::max(pace, relay.earlier_pace));
    if (ended >= kRecentChunks) {
      relay = {.ended_before = states[host]->relays_ended(), .earlier_pace = pace};
    } else if (backlog > 0) {
      const absl::Duration least = relay.busy / (ended + std::min(backlog, kChunksAtOnce));
      if (least * backlog > patience_) suspects.emplace_back(host, least);
    }
  }
  if (suspects.empty()) return false;
  std::ranges::sort(paces);
  const absl::Duration median =
      paces.size() > 1 ? paces[(paces.size() - 1) / 2] : absl::ZeroDuration();
  bool any = false;
  for (const auto& [host, least] : suspects) {
    relays_[host].slow = least > kTimesTheMedian * median;
    any = any || relays_[host].slow;
  }
  return any;
}

bool RelayWatch::IsBusy(ExchangeStates states) const {
  for (uint32_t host = 0; host < relays_.size(); ++host) {
    if (!relays_[host].slow && RelayBacklog(states[host]) > 0) return true;
  }
  return false;
}

}  // namespace weightlift
