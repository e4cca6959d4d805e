#include "loader/cast/cast.h"

#include <gtest/gtest.h>
#include <xmmintrin.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "base/testing.h"
#include "loader/cast/paths.h"

namespace weightlift {
namespace {

using enum Float;
using Bytes = std::vector<std::byte>;
using Patterns = std::vector<uint32_t>;
using Path = bool (*)(Cast, const std::byte*, uint64_t, std::byte*);

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The reference: IEEE 754's definitions, in doubles, which hold every value exactly.
struct Format {
  explicit Format(Float type)
      : fraction_bits(type == kF32 ? 23 : (type == kF16 ? 10 : 7)),
        bias(type == kF16 ? 15 : 127),
        sign(type == kF32 ? 0x80000000 : 0x8000),
        one(1U << fraction_bits),
        infinity(sign - one) {}

  double Magnitude(uint32_t bits) const {
    bits &= ~sign;
    if (bits >= infinity) return bits == infinity ? kInfinity : NAN;
    const int exponent = static_cast<int>(bits / one);
    return std::ldexp(bits % one + (exponent > 0 ? one : 0),
                      std::max(exponent, 1) - bias - fraction_bits);
  }

  uint32_t Nearest(double magnitude) const {
    if (magnitude == kInfinity) return infinity;
    const int exponent = std::max(std::ilogb(magnitude), 1 - bias);
    const double steps = std::nearbyint(std::ldexp(magnitude, fraction_bits - exponent));
    return static_cast<uint32_t>(std::min<double>(infinity, (exponent + bias - 1.0) * one + steps));
  }

  int fraction_bits;
  int bias;
  uint32_t sign;
  uint32_t one;
  uint32_t infinity;
};

uint32_t Reference(Cast cast, uint32_t bits) {
  const Format from(cast.from);
  const Format to(cast.to);
  const uint32_t sign = (bits & from.sign) != 0 ? to.sign : 0;
  const double magnitude = from.Magnitude(bits);
  if (!std::isnan(magnitude)) return sign | to.Nearest(magnitude);
  const auto payload = static_cast<uint32_t>(uint64_t{bits % from.one} * to.one / from.one);
  return sign | to.infinity | payload | (cast == Cast{kBF16, kF32} ? 0 : to.one / 2);
}

bool Overflows(Cast cast, uint32_t bits) {
  return std::isfinite(Format(cast.from).Magnitude(bits)) &&
         std::isinf(Format(cast.to).Magnitude(Reference(cast, bits)));
}

Bytes Packed(Float type, const Patterns& patterns) {
  const uint64_t size = FloatBytes(type);
  Bytes bytes(patterns.size() * size);
  for (size_t i = 0; i < patterns.size(); ++i) std::memcpy(&bytes[i * size], &patterns[i], size);
  return bytes;
}

Bytes Expected(Cast cast, Patterns patterns) {
  for (uint32_t& bits : patterns) bits = Reference(cast, bits);
  return Packed(cast.to, patterns);
}

// All of a 16-bit type. Of F32, every tie of the other type, its neighbours, and seeded values.
Patterns Inputs(Cast cast) {
  Patterns patterns;
  if (cast.from != kF32) {
    for (uint32_t bits = 0; bits <= 0xffff; ++bits) patterns.push_back(bits);
    return patterns;
  }
  const Format to(cast.to);
  std::mt19937 random(1);
  for (uint32_t bits = 0; bits < to.infinity; ++bits) {
    const double step = bits + 1 < to.infinity ? to.Magnitude(bits + 1) - to.Magnitude(bits)
                                               : to.Magnitude(bits) - to.Magnitude(bits - 1);
    const auto tie = std::bit_cast<uint32_t>(static_cast<float>(to.Magnitude(bits) + step / 2));
    const uint32_t sign = random() & 0x80000000;
    for (const uint32_t near : {tie - 1, tie, tie + 1, tie + (1U << random() % 13)}) {
      patterns.push_back(sign | near);
    }
  }
  for (uint32_t high = 0; high < 512; ++high) {
    for (const uint32_t low : {0, 1, 0x400000, 0x7fffff}) patterns.push_back(high << 23 | low);
  }
  for (int i = 0; i < 100'000; ++i) patterns.push_back(random());
  return patterns;
}

// A sanitizer build has no time for all.
Patterns Thinned(Patterns patterns) {
  if (!kSanitized) return patterns;
  constexpr uint32_t kLargestF32 = 0x7f7fffff;
  std::erase_if(patterns,
                [n = 0](uint32_t bits) mutable { return ++n % 31 != 0 && bits != kLargestF32; });
  return patterns;
}

Bytes Converted(Path path, Cast cast, const Bytes& source) {
  Bytes result(cast.ResultBytes(source.size()));
  path(cast, source.data(), source.size(), result.data());
  return result;
}

class CastTest : public testing::TestWithParam<Cast> {
 protected:
  static std::vector<Path> Paths() {
    if (CanCastWithAvx2()) return {CastBytes, CastPortably, CastWithAvx2};
    return {CastBytes, CastPortably};
  }

  testing::AssertionResult Same(const Bytes& actual, const Bytes& expected) const {
    if (std::memcmp(actual.data(), expected.data(), expected.size()) == 0) {
      return testing::AssertionSuccess();
    }
    const uint64_t byte = std::ranges::mismatch(actual, expected).in1 - actual.begin();
    return testing::AssertionFailure() << "wrong for " << inputs[byte / FloatBytes(cast.to)];
  }

  const Cast cast = GetParam();
  const Patterns inputs = Thinned(Inputs(cast));
};

TEST_P(CastTest, MatchesTheReferenceWhateverTheFloatingPointSettings) {
  const Bytes source = Packed(cast.from, inputs);
  const Bytes expected = Expected(cast, inputs);
  constexpr unsigned kDenormalsAreZero = 0x40;
  const unsigned usual = _mm_getcsr();
  const unsigned flushing = usual | _MM_FLUSH_ZERO_ON | kDenormalsAreZero;
  for (const unsigned settings : {usual, flushing | _MM_ROUND_UP, flushing | _MM_ROUND_DOWN,
                                  usual | _MM_ROUND_TOWARD_ZERO, /*all trap=*/0U}) {
    std::vector<Bytes> results;
    _mm_setcsr(settings);
    for (const Path path : Paths()) results.push_back(Converted(path, cast, source));
    _mm_setcsr(usual);
    for (const Bytes& result : results) EXPECT_TRUE(Same(result, expected)) << "MXCSR " << settings;
  }
}

TEST_P(CastTest, TakesAnyLengthAndAlignmentAndTouchesNothingElse) {
  std::mt19937 random(2);
  for (size_t count = 0; count < 70; ++count) {
    Patterns patterns(count);
    for (uint32_t& bits : patterns) bits = inputs[random() % inputs.size()];
    Bytes source = Packed(cast.from, patterns);
    const uint64_t bytes = source.size();
    const size_t skipped = random() % 32;
    source.insert(source.begin(), skipped, std::byte{0});
    source.shrink_to_fit();
    const size_t margin = 32 + random() % 32;
    Bytes expected(2 * margin + cast.ResultBytes(bytes), std::byte{0xA5});
    const Bytes untouched = expected;
    std::ranges::copy(Expected(cast, patterns), &expected[margin]);
    for (const Path path : Paths()) {
      Bytes actual = untouched;
      path(cast, source.data() + skipped, bytes, &actual[margin]);
      ASSERT_EQ(actual, expected) << count << " elements";
    }
  }
}

TEST_P(CastTest, ReportsOverflowOfFiniteValuesOnlyWhereverTheyAre) {
  Patterns fitting;
  Patterns overflowing;
  for (const uint32_t bits : inputs) {
    (Overflows(cast, bits) ? overflowing : fitting).push_back(bits);
  }
  EXPECT_EQ(overflowing.empty(), cast.from == kF16 || cast.to == kF32);
  Bytes result(4 * inputs.size());
  const Bytes harmless = Packed(cast.from, fitting);
  const uint64_t unit = cast.unit();
  for (const Path path : Paths()) {
    EXPECT_FALSE(path(cast, harmless.data(), harmless.size(), result.data()));
    for (size_t i = 0; i < overflowing.size(); ++i) {
      Bytes source(37 * unit);
      std::memcpy(&source[i % 37 * unit], &overflowing[i], unit);
      ASSERT_TRUE(path(cast, source.data(), source.size(), result.data())) << overflowing[i];
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, CastTest,
                         testing::Values(Cast{kF32, kF16}, Cast{kF32, kBF16}, Cast{kF16, kF32},
                                         Cast{kF16, kBF16}, Cast{kBF16, kF32}, Cast{kBF16, kF16}));

// A host that holds the narrow form may widen it for another, which narrows it again.
TEST(RoundTripTest, NarrowingWhatWasWidenedChangesNothing) {
  for (const Cast cast : {Cast{kF32, kF16}, Cast{kF32, kBF16}}) {
    const Bytes once = Converted(CastBytes, cast, Packed(kF32, Thinned(Inputs(cast))));
    const Bytes widened = Converted(CastBytes, {cast.to, kF32}, once);
    EXPECT_TRUE(Converted(CastBytes, cast, widened) == once);
  }
}

TEST(NoCastTest, CopiesAnyNumberOfBytes) {
  const Bytes source = Packed(kF32, {0x7f800001, 0xffffffff});
  Bytes result(source.size());
  EXPECT_FALSE(CastBytes({kF16, kF16}, source.data(), 7, result.data()));
  EXPECT_EQ(result, Packed(kF32, {0x7f800001, 0x00ffffff}));
}

}  // namespace
}  // namespace weightlift
