#include <cstring>

#include "loader/cast/element.h"
#include "loader/cast/paths.h"

namespace weightlift {
namespace {

template <Float from, Float to>
bool CastElements(const std::byte* __restrict source, uint64_t count,
                  std::byte* __restrict destination) {
  uint32_t overflowed = 0;
  for (uint64_t i = 0; i < count; ++i) {
    FloatBits<from> bits = 0;
    std::memcpy(&bits, source + i * sizeof(bits), sizeof(bits));
    const FloatBits<to> result = CastElement<from, to>(bits, overflowed);
    std::memcpy(destination + i * sizeof(result), &result, sizeof(result));
  }
  return overflowed != 0;
}

}  // namespace

bool CastPortably(Cast cast, const std::byte* from, uint64_t bytes, std::byte* to) {
  return WithTypesOf(cast, [&]<Float source, Float result>() {
    return CastElements<source, result>(from, bytes / FloatBytes(source), to);
  });
}

}  // namespace weightlift
