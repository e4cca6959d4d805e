// Finds the relays of an exchange that hold the others up.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/time/time.h"
#include "weightlift/internal/exchange.pb.h"

namespace weightlift {

// The latest state of each host of an exchange. Null for a host that is absent.
using ExchangeStates = std::span<const internal::ExchangeState* const>;

// A watch on how quickly each host passes chunks on. A relay is slow if it has fallen behind and
// takes far longer over a chunk than most others do: where all lag, a taker is the cause.
class RelayWatch {
 public:
  // A relay that will have caught up within `patience` is left alone.
  RelayWatch(uint32_t hosts, absl::Duration patience) : patience_(patience), relays_(hosts) {}

  // `steady` says that every host that is present takes in what it is sent. Returns whether a relay
  // has been found slow.
  bool Observe(ExchangeStates states, bool steady, absl::Time now);
  // Another process has taken the host's rank.
  void Forget(uint32_t host) { relays_[host] = {}; }

  bool IsSlow(uint32_t host) const { return relays_[host].slow; }
  // Whether chunks are still to come from relays that are not slow.
  bool IsBusy(ExchangeStates states) const;

 private:
  // One host's standing and pace.
  struct Relay {
    bool slow = false;
    // Since a recent start: how many chunks it had ended then, and for how long it has had any.
    uint64_t ended_before = 0;
    absl::Duration busy;
    // The time for a chunk, before that start.
    absl::Duration earlier_pace;
  };

  const absl::Duration patience_;
  std::vector<Relay> relays_;
  absl::Time observed_ = absl::InfiniteFuture();
};

// How many chunks the host has yet to pass on.
uint64_t RelayBacklog(const internal::ExchangeState* state);

}  // namespace weightlift
