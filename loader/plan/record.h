// Plans from the records that the coordinator and its workers pass around.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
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

}  // namespace weightlift
