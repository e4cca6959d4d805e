// Conversions among the floating-point types that a load can cast.
#pragma once

#include <cstddef>
#include <cstdint>

namespace weightlift {

enum class Float : uint8_t { kF32, kF16, kBF16 };

constexpr uint64_t FloatBytes(Float type) { return type == Float::kF32 ? 4 : 2; }

// With equal types, as by default, a plain copy of bytes of any type.
struct Cast {
  Float from = Float::kF32;
  Float to = Float::kF32;

  constexpr bool none() const { return from == to; }
  constexpr bool narrows() const { return FloatBytes(to) < FloatBytes(from); }
  // The source bytes that cannot be divided.
  constexpr uint64_t unit() const { return none() ? 1 : FloatBytes(from); }
  // What whole units of the source become.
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
