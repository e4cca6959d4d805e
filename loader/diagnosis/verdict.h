// Which stage limited a load, and which host. A pure function of what the hosts measured.
#pragma once

#include <span>

#include "weightlift/internal/exchange.pb.h"
#include "weightlift/v1/report.pb.h"

namespace weightlift {

// `all_stage_times` are those of the report's hosts and then of its source peers. Sets `limited_by`
// and `stage_seconds` of each, and `limited_by` and `slowest_host` of the report.
//
// Time spent sending is the network's, except as far as the recipient was sitting on the messages.
// Whoever has most time of its own is the slowest, and its largest stage is the limit. If that is
// the network, the slowest is the one whose links, out and in, were waited for most.
void Diagnose(std::span<const internal::StageTimes> all_stage_times, v1::Report& report);

}  // namespace weightlift
