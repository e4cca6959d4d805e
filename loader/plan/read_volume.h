#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "loader/plan/plan.h"
#include "loader/plan/wanted_ranges.h"

namespace weightlift {

// The bytes that one pass reads for these puts, which are by form, with the gaps that it runs
// across. It works form by form, and visits single tensors only where a small one is left out.
uint64_t ReadVolume(const Plan& plan, std::span<const std::vector<Put>> puts);

}  // namespace weightlift
