// Sizes, and arithmetic on them.
#pragma once

#include <cstdint>

namespace weightlift {

inline constexpr uint64_t kKiB = 1024;
inline constexpr uint64_t kMiB = 1024 * kKiB;
inline constexpr uint64_t kGiB = 1024 * kMiB;

// Also the alignment of direct reads.
inline constexpr uint64_t kPageBytes = 4 * kKiB;
inline constexpr uint64_t kHugePageBytes = 2 * kMiB;

// The size of a shard's SHA-256.
inline constexpr uint64_t kDigestBytes = 32;

constexpr uint64_t CeilDiv(uint64_t n, uint64_t unit) { return n / unit + (n % unit != 0 ? 1 : 0); }
constexpr uint64_t RoundUp(uint64_t n, uint64_t unit) { return CeilDiv(n, unit) * unit; }
constexpr uint64_t RoundDown(uint64_t n, uint64_t unit) { return n - n % unit; }

}  // namespace weightlift
