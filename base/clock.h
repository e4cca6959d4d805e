#pragma once

#include <chrono>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace weightlift {

// The time of day when first called, and steady from then on, so that setting the system's clock
// fires no time-out.
inline absl::Time SteadyNow() {
  const auto uptime = [] {
    return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
  };
  static const absl::Time boot = absl::Now() - uptime();
  return boot + uptime();
}

}  // namespace weightlift
