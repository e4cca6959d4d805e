#pragma once

#include "coordinator/fleet.h"
#include "coordinator/load.h"
#include "weightlift/v1/load.pb.h"

namespace weightlift {

// Whether every host is connected and reports its part committed. Readiness is never stored, only
// worked out from the hosts' latest states.
bool IsWhole(const Load& load, const Fleet& fleet);

// A load as clients see it, without its report.
v1::Model ViewOf(const Load& load, const Fleet& fleet);

}  // namespace weightlift
