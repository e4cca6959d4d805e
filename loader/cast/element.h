// The conversion of one element, which the CPU's portable path and the GPU's kernel share.
//
// Everything is constexpr, which makes it device code too, and free of branches, so that loops over
// it vectorise. The two conversions between int and float are exact, so no floating-point setting
// bears on them.
//
// A NaN keeps its sign and the high bits of its payload. It becomes quiet, as in x86's own
// conversions, except from BF16 to F32, which only appends zeros.
#pragma once

#include <cstdint>
#include <type_traits>

#include "loader/cast/cast.h"

namespace weightlift {

template <Float type>
using FloatBits = std::conditional_t<type == Float::kF32, uint32_t, uint16_t>;

inline constexpr int32_t kF32InfinityBits = 0x7f800000;
inline constexpr int32_t kF16InfinityBits = 0x7c00;

// The bits of the smallest F32 that rounds to infinity in a 16-bit type.
constexpr int32_t FirstOverflowBits(Float type) {
  return type == Float::kF16 ? 0x477ff000 : 0x7f7f8000;
}

// Magnitudes are the bits without the sign. They are signed because SSE2 compares no others.
namespace magnitude {

constexpr int32_t kExponentOne = 1 << 23;
constexpr int32_t PowerOfTwo(int exponent) { return (exponent + 127) * kExponentOne; }

constexpr int32_t Pick(bool first, int32_t a, int32_t b) {
  return b ^ ((a ^ b) & -static_cast<int32_t>(first));
}
constexpr int32_t Min(int32_t a, int32_t b) { return Pick(a < b, a, b); }
constexpr int32_t Max(int32_t a, int32_t b) { return Pick(a > b, a, b); }

// Drops the low `bits`, rounding to nearest even.
constexpr int32_t RoundOff(int32_t value, int bits) {
  return (value + (1 << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits;
}

constexpr int32_t F32OfF16(int32_t half) {
  const int32_t normal = (half << 13) + PowerOfTwo(-15);
  const int32_t subnormal =
      __builtin_bit_cast(int32_t, static_cast<float>(half)) - 24 * kExponentOne;
  const int32_t finite = Pick(half >= 0x400, normal, Pick(half == 0, 0, subnormal));
  const int32_t quiet = Pick(half > kF16InfinityBits, 0x400000, 0);
  return Pick(half < kF16InfinityBits, finite, (half << 13) | kF32InfinityBits | quiet);
}

constexpr int32_t F16OfF32(int32_t single) {
  // Both are the result with 13 bits more. Of a subnormal's low 12 bits it matters only whether any
  // is set, and with them folded into the next it is a whole multiple of 2^-37.
  const int32_t normal = Min(single, PowerOfTwo(16)) - PowerOfTwo(-15);
  const int32_t small = Min(Max(single, PowerOfTwo(-26)), PowerOfTwo(-14));
  const int32_t folded = (small | ((small & 0xfff) + 0xfff)) & ~0xfff;
  const auto subnormal =
      static_cast<int32_t>(__builtin_bit_cast(float, folded + 37 * kExponentOne));
  return Pick(single > kF32InfinityBits, 0x7e00 | ((single >> 13) & 0x3ff),
              RoundOff(Pick(single < PowerOfTwo(-14), subnormal, normal), 13));
}

constexpr int32_t BF16OfF32(int32_t single) {
  return Pick(single > kF32InfinityBits, 0x40 | (single >> 16),
              RoundOff(Min(single, kF32InfinityBits), 16));
}

}  // namespace magnitude

// Sets `overflowed` to 1 if a finite value becomes infinite, and otherwise leaves it.
template <Float from, Float to>
constexpr FloatBits<to> CastElement(FloatBits<from> bits, uint32_t& overflowed) {
  static_assert(from != to);
  const uint32_t leading = static_cast<uint32_t>(bits) << (from == Float::kF32 ? 0 : 16);
  const uint32_t sign = leading & 0x80000000;
  auto single = static_cast<int32_t>(leading ^ sign);
  if constexpr (from == Float::kF16) single = magnitude::F32OfF16(single >> 16);
  if constexpr (to == Float::kF32) {
    return sign | single;
  } else {
    overflowed |= static_cast<uint32_t>(single >= FirstOverflowBits(to)) &
                  static_cast<uint32_t>(single < kF32InfinityBits);
    return (sign >> 16) |
           (to == Float::kF16 ? magnitude::F16OfF32(single) : magnitude::BF16OfF32(single));
  }
}

// Gives `convert.operator()<from, to>()` for the types of `cast`, which differ.
template <typename Convert>
constexpr auto WithTypesOf(Cast cast, Convert convert) {
  using enum Float;
  if (cast.from == kF32) {
    return cast.to == kF16 ? convert.template operator()<kF32, kF16>()
                           : convert.template operator()<kF32, kBF16>();
  }
  if (cast.from == kF16) {
    return cast.to == kF32 ? convert.template operator()<kF16, kF32>()
                           : convert.template operator()<kF16, kBF16>();
  }
  return cast.to == kF32 ? convert.template operator()<kBF16, kF32>()
                         : convert.template operator()<kBF16, kF16>();
}

}  // namespace weightlift
