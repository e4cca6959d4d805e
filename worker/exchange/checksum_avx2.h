#pragma once

#include <cstddef>

namespace weightlift {

// XXH3_64bits_update, for a CPU that has AVX2. The prebuilt library uses only SSE2.
void UpdateXxh3WithAvx2(void* state, const void* bytes, size_t size);

}  // namespace weightlift
