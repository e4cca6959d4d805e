#include "worker/exchange/checksum.h"

#include "worker/exchange/checksum_avx2.h"

namespace weightlift {

void Checksum::Add(std::span<const std::byte> bytes) {
  if (__builtin_cpu_supports("avx2"))
    return UpdateXxh3WithAvx2(&state_, bytes.data(), bytes.size());
  XXH3_64bits_update(&state_, bytes.data(), bytes.size());
}

uint64_t ChecksumOf(Fragments payload) {
  Checksum checksum;
  for (const std::span<const std::byte> fragment : payload) checksum.Add(fragment);
  return checksum.value();
}

}  // namespace weightlift
