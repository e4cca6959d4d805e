#pragma once

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "transport/transport.h"

namespace weightlift {

// The 64-bit XXH3 of bytes that come piece by piece.
class Checksum {
 public:
  Checksum() { XXH3_64bits_reset(&state_); }

  void Add(std::span<const std::byte> bytes);
  uint64_t value() const { return XXH3_64bits_digest(&state_); }

 private:
  XXH3_state_t state_{};
};

uint64_t ChecksumOf(Fragments payload);

}  // namespace weightlift
