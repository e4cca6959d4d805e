#pragma once

#include <cstdint>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace weightlift {

// A shape, or a position within one, in elements.
using Dims = absl::InlinedVector<uint64_t, 2>;

// For shapes within those of a Manifest, which cannot overflow.
inline uint64_t ElementCount(const Dims& shape) {
  uint64_t count = 1;
  for (const uint64_t size : shape) count *= size;
  return count;
}

// "[6, 4]".
inline std::string FormatDims(const Dims& dims) {
  return absl::StrCat("[", absl::StrJoin(dims, ", "), "]");
}

}  // namespace weightlift
