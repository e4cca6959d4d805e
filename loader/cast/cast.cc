#include "loader/cast/cast.h"

#include <algorithm>

#include "loader/cast/paths.h"

namespace weightlift {

bool CastBytes(Cast cast, const std::byte* from, uint64_t bytes, std::byte* to) {
  if (cast.none()) {
    std::copy_n(from, bytes, to);
    return false;
  }
  return CanCastWithAvx2() ? CastWithAvx2(cast, from, bytes, to)
                           : CastPortably(cast, from, bytes, to);
}

}  // namespace weightlift
