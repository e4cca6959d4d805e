#include "job/update/relay_table.h"

#include <algorithm>
#include <cmath>

namespace weightlift {
namespace {

constexpr absl::Duration kRateWindow = absl::Milliseconds(500);
// A member that is fetching reports several times a second.
constexpr absl::Duration kGoneAfter = absl::Seconds(3);
constexpr int kMostFailedRelays = 3;
constexpr double kClearlyFaster = 1.5;
// A trial takes from the publisher's link, so it must have time to pay.
constexpr double kLeastSecondsLeft = 2;

}  // namespace

RelayTable::Member* RelayTable::Chain::Find(const std::string& address) {
  const auto found = std::ranges::find(
      members, address,
      [](const Member& one) -> const std::string& { return one.progress.member(); });
  return found == members.end() ? nullptr : &*found;
}

double RelayTable::Chain::BestRate() const {
  double best = 0;
  for (const Member& member : members) best = std::max(best, member.best_rate);
  return best;
}

// A chain that is still fetching stays, since its relays may have what the publisher has dropped.
void RelayTable::ForgetBefore(uint64_t version) {
  absl::Time now = absl::InfinitePast();
  for (const auto& [key, chain] : chains_) {
    for (const Member& member : chain.members) now = std::max(now, member.heard);
  }
  const auto is_fetching = [&](const Member& one) {
    return !one.complete() && now - one.heard <= kGoneAfter;
  };
  std::erase_if(chains_, [&](const auto& one) {
    return one.first.first < version && std::ranges::none_of(one.second.members, is_fetching);
  });
  std::erase_if(latest_, [&](const auto& one) { return !chains_.contains(one.second); });
}

RelayTable::Member& RelayTable::Join(const Progress& progress, absl::Time now) {
  const Key key = {progress.version(), progress.view()};
  bool was_slow = false;
  if (const auto known = latest_.find(progress.member()); known != latest_.end()) {
    Chain& chain = chains_.at(known->second);
    Member* const old = chain.Find(progress.member());
    if (known->second == key) return *old;
    was_slow = !old->relays && old->best_rate < chain.BestRate() / 2;
    chain.members.remove_if([&](const Member& one) { return &one == old; });
  }
  latest_[progress.member()] = key;
  return chains_[key].members.emplace_back(
      Member{.relays = !was_slow, .earlier = progress, .since = now});
}

// One that does not relay goes to the end of the chain, where a link is free. One with another base
// could not pass on a delta, and is of use only once it has everything.
std::string RelayTable::UpstreamOf(const Chain& chain, const Member& member, absl::Time now) {
  const bool on_trial = chain.trial && chain.trial->member == member.progress.member();
  if (on_trial || member.shuns_relays) return "";
  const Member* fetching = nullptr;
  const Member* complete = nullptr;
  bool is_earlier = true;
  for (const Member& other : chain.members) {
    is_earlier = is_earlier && &other != &member;
    if (&other == &member || !other.relays || (!other.complete() && now - other.heard > kGoneAfter))
      continue;
    const bool is_source = other.progress.member() == member.source;
    if ((is_earlier || !member.relays) &&
        other.progress.base_version() == member.progress.base_version()) {
      fetching = &other;
      if (is_source && !is_earlier) break;  // A latecomer would hold it up.
    }
    if (other.complete() && (complete == nullptr || complete->progress.member() != member.source))
      complete = &other;
  }
  const Member* const chosen = fetching != nullptr ? fetching : complete;
  return chosen == nullptr ? "" : chosen->progress.member();
}

void RelayTable::Judge(Chain& chain, Member& member, absl::Time now) {
  const Trial trial = std::exchange(chain.trial, std::nullopt).value();
  if (member.rate <= kClearlyFaster * trial.rate_before) {
    member.relays = member.relays && !trial.lagged;
    chain.trials += trial.lagged ? 0 : 1;
  } else if (!member.relays) {
    member.shuns_relays = true;  // It may have had to share the last one.
  } else if (Member* const relay = chain.Find(trial.relay); relay != nullptr && trial.was_behind) {
    relay->relays = false;
  } else {
    for (Member& head : chain.members) {
      if (head.source.empty() && !head.complete() && head.best_rate > 0 &&
          kClearlyFaster * head.best_rate < member.rate) {
        head.relays = false;
        chain.trials = 0;
      }
    }
  }
  chain.next_trial = now + kRateWindow * std::pow(4, chain.trials);
}

// At once for one that lags behind its relay, and else for each in turn, ever more rarely.
void RelayTable::ConsiderTrial(Chain& chain, Member& member, const Rates& rates, absl::Time now) {
  const Member* const relay = chain.Find(member.source);
  const Progress& own = member.progress;
  const bool is_filling = member.earlier.done_bytes() == 0;
  const bool ends_soon =
      static_cast<double>(own.total_bytes() - own.done_bytes()) < kLeastSecondsLeft * rates.done;
  if (relay == nullptr || chain.trial || is_filling || ends_soon) return;
  const double lead =
      static_cast<double>(relay->progress.done_bytes()) - static_cast<double>(own.done_bytes());
  const bool is_behind = lead > rates.done * absl::ToDoubleSeconds(kRateWindow);
  const bool lags = !member.has_lagged && is_behind &&
                    rates.wire < (relay->complete() ? chain.BestRate() : relay->rate) /
                                     (member.relays ? 2 : kClearlyFaster);
  const auto is_due = [](const Member& one) {
    return one.relays && !one.was_tried && !one.complete() && !one.source.empty();
  };
  const bool has_turn = now >= chain.next_trial && is_due(member) &&
                        &*std::ranges::find_if(chain.members, is_due) == &member;
  if (!lags && !has_turn) return;
  member.was_tried = true;
  member.has_lagged = member.has_lagged || lags;
  chain.trial = {own.member(), member.source, rates.wire, is_behind, lags};
}

std::string RelayTable::SourceFor(const Progress& progress, absl::Time now) {
  Member& member = Join(progress, now);
  Chain& chain = chains_.at(latest_.at(progress.member()));
  member.progress = progress;
  member.heard = now;
  if (Member* const failed = chain.Find(progress.failed())) failed->relays = false;
  if (!progress.failed().empty() && ++member.failures == kMostFailedRelays)
    member.shuns_relays = true;
  if (const Member* tried = chain.trial ? chain.Find(chain.trial->member) : nullptr;
      tried == nullptr || tried->complete() || now - tried->heard > kGoneAfter) {
    chain.trial.reset();
  }
  if (member.complete()) return "";
  const bool is_measured = now - member.since >= kRateWindow;
  if (is_measured) {
    const auto per_second = [&](uint64_t bytes, uint64_t earlier) {
      return static_cast<double>(bytes - std::min(earlier, bytes)) /
             absl::ToDoubleSeconds(now - member.since);
    };
    const Rates rates = {per_second(progress.received_bytes(), member.earlier.received_bytes()),
                         per_second(progress.done_bytes(), member.earlier.done_bytes())};
    member.rate = rates.wire;
    member.best_rate = std::max(member.best_rate, member.rate);
    if (chain.trial && chain.trial->member == progress.member()) {
      Judge(chain, member, now);
    } else {
      ConsiderTrial(chain, member, rates, now);
    }
  }
  const std::string before = std::exchange(member.source, UpstreamOf(chain, member, now));
  if (is_measured || member.source != before) {
    member.earlier = progress;
    member.since = now;
  }
  return member.source;
}

}  // namespace weightlift
