#pragma once

#include <algorithm>
#include <utility>

#include "absl/time/time.h"

namespace weightlift {

// A limit on how often a Coordinator is advanced. In a large fleet there is always news, and a pass
// over it takes long, so the passes get at most a tenth of the time.
class Pacer {
 public:
  // The longest rest, and so the longest time between two passes of a busy coordinator.
  static constexpr absl::Duration kTick = absl::Milliseconds(50);

  // How long to rest after a pass that took this long.
  absl::Duration RestAfter(absl::Duration pass) {
    // The shorter of two, since a pass that has planned a load says nothing of the next.
    const absl::Duration rest = 9 * std::min(pass, std::exchange(last_pass_, pass));
    return rest < absl::Milliseconds(1) ? absl::ZeroDuration() : std::min(rest, kTick);
  }

 private:
  absl::Duration last_pass_;
};

}  // namespace weightlift
