// Plans from the records that the coordinator and its workers pass around.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "loader/plan/plan.h"
#include "loader/plan/source_map.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

// The plan options that the scan found, as opposed to those that the user's spec sets.
PlanOptions OptionsOf(const internal::LoadRecord& record);

absl::StatusOr<Plan> PlanOfRecord(std::shared_ptr<const Manifest> manifest,
                                  const internal::LoadRecord& record);

// Nothing for a `resident_source` that is not set.
absl::StatusOr<std::optional<Resident>> ResidentOf(
    std::shared_ptr<const Manifest> manifest, const internal::ResidentSourceSpec& resident_source);

// How often a worker that is busy with a load of so many hosts reports its state. Up to a thousand
// hosts, their coordinator gets at most 2,000 states a second.
inline absl::Duration ReportInterval(size_t hosts) {
  return std::clamp(absl::Microseconds(500 * hosts), absl::Milliseconds(100),
                    absl::Milliseconds(500));
}

}  // namespace weightlift
