// What a load's report says of its files: their versions, and which were checked.
#pragma once

#include <span>

#include "loader/checkpoint/manifest.h"
#include "weightlift/internal/exchange.pb.h"
#include "weightlift/v1/report.pb.h"

namespace weightlift {

void ReportVersions(const Manifest& manifest, v1::Report& report);

// `outcomes` are those of all hosts.
void ReportChecks(const Manifest& manifest, std::span<const internal::FileOutcomes> outcomes,
                  v1::Report& report);

}  // namespace weightlift
