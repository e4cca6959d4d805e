#pragma once

#include <cstdint>
#include <vector>

#include "loader/plan/block_stream.h"

namespace weightlift {

// The same work in blocks of about `bytes` each, in order.
std::vector<Block> SlicesOf(const Block& block, uint64_t bytes);

}  // namespace weightlift
