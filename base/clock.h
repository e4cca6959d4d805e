#pragma once

#include <chrono>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace weightlift {

// A monotonic clock that starts at the time of day, so that setting the system's clock fires no
// timeout.
inline absl::Time SteadyNow() {
  const auto uptime = [] {
    return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
  };
  static const absl::Time boot = absl::Now() - uptime();
  return boot + uptime();
}

}  // namespace weightlift
