#pragma once

#include "absl/time/time.h"

namespace weightlift {

// The coordinator's timeouts and retry intervals.
struct Timeouts {
  // A host that shows no progress for this long ends the load.
  absl::Duration stall = absl::Seconds(120);
  // A host whose connection stays down for this long loses its rank.
  absl::Duration reconnect = absl::Seconds(5);
  // How long the outcome of a load that is ending waits for its hosts to free their shards.
  absl::Duration release = absl::Seconds(5);
  // How long a refusal waits for a change that a worker may be about to report.
  absl::Duration news = absl::Milliseconds(200);
  // The time between repeats of a command.
  absl::Duration retry = absl::Seconds(2);
  // An exchange goes on without a sender that has said nothing, or moved nothing, for this long.
  absl::Duration silence = absl::Seconds(3);
  // How long a worker may take to come back to a new coordinator, or to report its peer address.
  absl::Duration late = absl::Seconds(1);
};

// A longer gap between two advances was a pause of the coordinator itself, during which it could
// not hear of any worker.
inline constexpr absl::Duration kLongPause = absl::Milliseconds(500);

}  // namespace weightlift
