// Conversions among the floating-point types that a load can cast.
#pragma once

#include <cstddef>
#include <cstdint>

namespace weightlift {

enum class Float : uint8_t { kF32, kF16, kBF16 };

constexpr uint64_t FloatBytes(Float type) { return type == Float::kF32 ? 4 : 2; }

// A conversion between two types. Equal types, the default, mean a plain copy of any bytes.
struct Cast {
  Float from = Float::kF32;
  Float to = Float::kF32;

  constexpr bool none() const { return from == to; }
  constexpr bool narrows() const { return FloatBytes(to) < FloatBytes(from); }
  // The smallest number of source bytes that can be converted: an element, or 1 with no cast.
  constexpr uint64_t unit() const { return none() ? 1 : FloatBytes(from); }
  // The size of the result for `bytes` of the source, which are whole units.
  constexpr uint64_t ResultBytes(uint64_t bytes) const {
    return none() ? bytes : bytes / FloatBytes(from) * FloatBytes(to);
  }
  bool operator==(const Cast&) const = default;
};

// Converts `bytes` of the source, which are whole units, on the CPU. Neither side need be aligned,
// and they do not overlap. Rounds to nearest even and keeps subnormals, whatever the thread's
// floating-point settings. Returns whether a finite value became infinite.
bool CastBytes(Cast cast, const std::byte* from, uint64_t bytes, std::byte* to);

}  // namespace weightlift
