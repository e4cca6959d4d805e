// This file is compiled for AVX2, so it must define nothing that other files define too.
#include "worker/exchange/checksum_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace weightlift {

void UpdateXxh3WithAvx2(void* state, const void* bytes, size_t size) {
  XXH3_64bits_update(static_cast<XXH3_state_t*>(state), bytes, size);
}

}  // namespace weightlift
