#include <immintrin.h>

#include <algorithm>

#include "loader/cast/element.h"
#include "loader/cast/paths.h"

// Not a flag for the whole file, which would reach the inline functions that other files share.
#define WL_AVX2 __attribute__((target("avx2,f16c")))

namespace weightlift {
namespace {

constexpr uint64_t kBlock = 16;

// A block's elements as F32.
struct Singles {
  __m256i low;
  __m256i high;
};

template <Float type>
WL_AVX2 __m256i LoadEight(const std::byte* from) {
  if constexpr (type == Float::kF32) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(from));
  } else {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from));
    return type == Float::kF16 ? _mm256_castps_si256(_mm256_cvtph_ps(halves))
                               : _mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
  }
}

// Right for all but NaNs.
WL_AVX2 __m256i RoundToBF16(__m256i singles) {
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(singles, 16), _mm256_set1_epi32(1));
  const __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
  return _mm256_srli_epi32(_mm256_add_epi32(singles, bias), 16);
}

WL_AVX2 __m128i RoundToF16(__m256i singles) {
  return _mm256_cvtps_ph(_mm256_castsi256_ps(singles), _MM_FROUND_TO_NEAREST_INT);
}

template <Float type>
WL_AVX2 void StoreBlock(Singles block, std::byte* to) {
  auto* vectors = reinterpret_cast<__m256i_u*>(to);
  if constexpr (type == Float::kF32) {
    _mm256_storeu_si256(vectors, block.low);
    _mm256_storeu_si256(vectors + 1, block.high);
  } else if constexpr (type == Float::kF16) {
    _mm256_storeu_si256(vectors, _mm256_set_m128i(RoundToF16(block.high), RoundToF16(block.low)));
  } else {
    // Packing interleaves the two halves of its operands.
    const __m256i packed = _mm256_packus_epi32(RoundToBF16(block.low), RoundToBF16(block.high));
    _mm256_storeu_si256(vectors, _mm256_permute4x64_epi64(packed, 0b11'01'10'00));
  }
}

// Whether none is a NaN, infinite, or large enough to become so.
template <Float type>
WL_AVX2 bool FitsIn(Singles block) {
  const __m256i unsign = _mm256_set1_epi32(0x7fffffff);
  const __m256i largest =
      _mm256_max_epi32(_mm256_and_si256(block.low, unsign), _mm256_and_si256(block.high, unsign));
  const __m256i limit = _mm256_set1_epi32(FirstOverflowBits(type) - 1);
  return _mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, limit)) == 0;
}

// There is at least one block. Weights hardly ever hold what does not fit, so the blocks that do
// are left to the portable path.
template <Float from, Float to>
WL_AVX2 bool CastBlocks(const std::byte* source, uint64_t count, std::byte* destination) {
  bool overflowed = false;
  for (uint64_t next = 0; next < count; next += kBlock) {
    // The last block may overlap the one before.
    const uint64_t first = std::min(next, count - kBlock);
    const std::byte* in = source + first * FloatBytes(from);
    std::byte* out = destination + first * FloatBytes(to);
    const Singles block = {LoadEight<from>(in), LoadEight<from>(in + 8 * FloatBytes(from))};
    if (__builtin_expect(to == Float::kF32 || FitsIn<to>(block), true)) {
      StoreBlock<to>(block, out);
    } else {
      overflowed |= CastPortably({from, to}, in, kBlock * FloatBytes(from), out);
    }
  }
  return overflowed;
}

}  // namespace

bool CanCastWithAvx2() {
  // F16C's conversions ignore the rest of MXCSR, or are not changed by it.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c") &&
         (_mm_getcsr() & _MM_MASK_MASK) == _MM_MASK_MASK;
}

bool CastWithAvx2(Cast cast, const std::byte* from, uint64_t bytes, std::byte* to) {
  if (bytes < kBlock * cast.unit()) return CastPortably(cast, from, bytes, to);
  return WithTypesOf(cast, [&]<Float source, Float result>() {
    return CastBlocks<source, result>(from, bytes / FloatBytes(source), to);
  });
}

}  // namespace weightlift
