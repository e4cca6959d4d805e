// The ways in which CastBytes can do its work. All give the same bits, and take types that differ.
#pragma once

#include <cstddef>
#include <cstdint>

#include "loader/cast/cast.h"

namespace weightlift {

bool CastPortably(Cast cast, const std::byte* from, uint64_t bytes, std::byte* to);

// Whether the CPU has AVX2 and F16C, and this thread traps on no floating-point exception.
bool CanCastWithAvx2();
bool CastWithAvx2(Cast cast, const std::byte* from, uint64_t bytes, std::byte* to);

}  // namespace weightlift
