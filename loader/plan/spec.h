// From a request to a plan, and from a plan to a report. A dry run, the coordinator and every
// worker all come through here.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/plan/plan.h"
#include "weightlift/v1/load.pb.h"

namespace weightlift {

// Refuses what is wrong with `spec` whatever the checkpoint and the hosts.
absl::Status CheckSpec(const v1::LoadSpec& spec);

// `options`, with what the spec sets.
PlanOptions OptionsOf(const v1::LoadSpec& spec, PlanOptions options);

// The rules that `spec` gives or names. Here and below, `family_rules` are those that "tp" stands
// for.
absl::StatusOr<v1::Layout> LayoutOf(const v1::LoadSpec& spec, const v1::Layout& family_rules);

absl::StatusOr<Plan> MakePlan(std::shared_ptr<const Manifest> manifest, const v1::LoadSpec& spec,
                              std::vector<HostShape> hosts, PlanOptions options = {},
                              const v1::Layout& family_rules = {});

// Measures every host, which completes the validation. Its warnings follow `scan_warnings`.
absl::StatusOr<v1::Report> MeasurePlan(const Plan& plan,
                                       const std::vector<std::string>& scan_warnings);

// The warning that a cast overflowed in the tensors `names`, of which there is at least one.
std::string OverflowWarning(const std::vector<std::string>& names);

v1::Error ToError(const absl::Status& status);
// OK for an error that is not set.
absl::Status FromError(const v1::Error& error);

}  // namespace weightlift
