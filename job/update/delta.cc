#include "job/update/delta.h"

#include <emmintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "google/protobuf/io/coded_stream.h"

namespace weightlift {
namespace {

constexpr size_t kStrideBytes = 64;
constexpr size_t kMostBytesOfAStride = 2 * kStrideBytes + 16;

// A bit for each of kStrideBytes bytes, which is set where they differ.
uint64_t DifferingBytes(const std::byte* a, const std::byte* b) {
  uint64_t equal = 0;
  for (size_t at = 0; at < kStrideBytes; at += 16) {
    // NOLINTBEGIN(portability-simd-intrinsics): every x86-64 has SSE2.
    const __m128i same = _mm_cmpeq_epi8(_mm_loadu_si128(reinterpret_cast<const __m128i*>(a + at)),
                                        _mm_loadu_si128(reinterpret_cast<const __m128i*>(b + at)));
    equal |= static_cast<uint64_t>(_mm_movemask_epi8(same)) << at;
    // NOLINTEND(portability-simd-intrinsics)
  }
  return ~equal;
}

uint64_t DifferingBytesAt(std::span<const std::byte> a, std::span<const std::byte> b, size_t at) {
  if (at + kStrideBytes <= a.size()) return DifferingBytes(&a[at], &b[at]);
  uint64_t differing = 0;
  for (size_t i = at; i < a.size(); ++i)
    differing |= static_cast<uint64_t>(a[i] != b[i]) << (i - at);
  return differing;
}

// A bit at the first byte of each element that differs.
template <size_t kBytes>
uint64_t DifferingElements(uint64_t bytes) {
  for (size_t shift = 1; shift < kBytes; shift *= 2) bytes |= bytes >> shift;
  return bytes & (UINT64_MAX / ((uint64_t{1} << kBytes) - 1));
}

// Whether every one of some strides throughout has changed too much, as it has after a dense
// update.
template <size_t kBytes>
bool LooksDense(std::span<const std::byte> base, std::span<const std::byte> next) {
  constexpr size_t kSamples = 16;
  if (next.size() < kSamples * kStrideBytes) return false;
  for (size_t i = 0; i < kSamples; ++i) {
    const size_t at = next.size() / kStrideBytes * i / kSamples * kStrideBytes;
    const size_t changed =
        std::popcount(DifferingElements<kBytes>(DifferingBytesAt(base, next, at)));
    if (changed * (kBytes + 1) <= kStrideBytes / 2) return false;
  }
  return true;
}

template <size_t kBytes>
bool Encode(std::span<const std::byte> base, std::span<const std::byte> next,
            std::vector<std::byte>& delta) {
  if (LooksDense<kBytes>(base, next)) return false;
  delta.resize(next.size() / 2 + kMostBytesOfAStride);
  auto* const first = reinterpret_cast<uint8_t*>(delta.data());
  uint8_t* out = first;
  size_t done = 0;
  for (size_t stride = 0; stride < next.size(); stride += kStrideBytes) {
    for (uint64_t bits = DifferingElements<kBytes>(DifferingBytesAt(base, next, stride)); bits != 0;
         bits &= bits - 1) {
      const size_t at = stride + std::countr_zero(bits);
      out =
          google::protobuf::io::CodedOutputStream::WriteVarint64ToArray((at - done) / kBytes, out);
      std::memcpy(out, &next[at], kBytes);
      out += kBytes;
      done = at + kBytes;
    }
    if (static_cast<size_t>(out - first) > next.size() / 2) return false;
  }
  delta.resize(out - first);
  return true;
}

template <size_t kBytes>
bool Apply(std::span<const std::byte> delta, std::span<std::byte> chunk) {
  google::protobuf::io::CodedInputStream in(reinterpret_cast<const uint8_t*>(delta.data()),
                                            static_cast<int>(delta.size()));
  size_t read = 0;
  for (size_t at = 0; read < delta.size(); at += kBytes, read += kBytes) {
    uint32_t skipped = 0;
    if (!in.ReadVarint32(&skipped)) return false;
    at += size_t{skipped} * kBytes;
    read = in.CurrentPosition();
    if (at + kBytes > chunk.size() || !in.Skip(kBytes)) return false;
    std::memcpy(&chunk[at], &delta[read], kBytes);
  }
  return true;
}

}  // namespace

bool EncodeDelta(std::span<const std::byte> base, std::span<const std::byte> next,
                 uint32_t element_bytes, std::vector<std::byte>& delta) {
  constexpr std::array kByWidth = {Encode<1>, Encode<2>, Encode<4>, Encode<8>};
  return kByWidth.at(std::countr_zero(element_bytes))(base, next, delta);
}

bool ApplyDelta(std::span<const std::byte> delta, uint32_t element_bytes,
                std::span<std::byte> chunk) {
  constexpr std::array kByWidth = {Apply<1>, Apply<2>, Apply<4>, Apply<8>};
  return kByWidth.at(std::countr_zero(element_bytes))(delta, chunk);
}

}  // namespace weightlift
