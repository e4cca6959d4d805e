// The most that input may ask for. docs/limits.md lists these for users.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/units.h"

namespace weightlift {

// Checkpoints.
inline constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // As in the reference reader.
// The headers of all files together. This keeps an encoded manifest within what Protobuf can parse.
inline constexpr uint64_t kMaxAllHeaderBytes = kGiB;
inline constexpr uint64_t kMaxIndexBytes = 256 * kMiB;
inline constexpr uint64_t kMaxConfigBytes = 4 * kMiB;
inline constexpr uint64_t kMaxWeightFiles = 1 << 16;
inline constexpr uint64_t kMaxTensors = 1 << 20;
inline constexpr uint64_t kMaxPieces = 1 << 22;
inline constexpr uint64_t kMaxDimensions = 64;
inline constexpr uint64_t kMaxNameBytes = 4096;
inline constexpr uint64_t kMaxNesting = 64;

// Layouts.
inline constexpr uint64_t kMaxLayoutBytes = 2 * kMiB;
inline constexpr uint64_t kMaxRules = 4096;
inline constexpr uint64_t kMaxRuleBytes = 64 * kKiB;
// The size of all of a layout's patterns, as RE2 compiles them.
inline constexpr uint64_t kMaxPatternSteps = 1 << 18;
// A shard is filled from one box for each combination of segments.
inline constexpr uint64_t kMaxBoxes = 4096;
inline constexpr uint64_t kMaxAxes = 64;

// Jobs.
inline constexpr uint32_t kMaxHosts = 1 << 16;
inline constexpr uint64_t kMaxDevices = 1 << 20;

inline constexpr std::string_view kSeeLimits = "; see docs/limits.md";

// INVALID_ARGUMENT if `count` is over `limit`: "SUBJECT is over the limit of 64 UNITS; see ...".
inline absl::Status CheckLimit(std::string_view subject, uint64_t count, uint64_t limit,
                               std::string_view units) {
  if (count <= limit) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(subject, " is over the limit of ", limit, " ", units, kSeeLimits));
}

// Whether `status` comes from CheckLimit, annotated or not. Such input is not corrupt, and needs no
// other cure.
inline bool IsOverLimit(const absl::Status& status) {
  return status.message().ends_with(kSeeLimits);
}

}  // namespace weightlift
