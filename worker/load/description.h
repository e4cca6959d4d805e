#pragma once

#include <cstdint>
#include <string>

#include "loader/plan/host_plan.h"
#include "loader/plan/placement.h"

namespace weightlift {

// A serialized v1::AttachResponse with the fields that follow from the plan: the device's numbers,
// the mesh, and its forms and shards. `device` is local.
std::string DescribeDevice(const HostPlan& host, const Placement& placement, uint32_t device);

}  // namespace weightlift
