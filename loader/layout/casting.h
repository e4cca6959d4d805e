// Which tensors are cast, and to what.
#pragma once

#include <optional>
#include <string_view>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "loader/cast/cast.h"
#include "loader/checkpoint/manifest.h"

namespace weightlift {

// Reads "bf16", "F32" or "float16". Nothing for "" and "keep".
absl::StatusOr<std::optional<DType>> ParseCastType(std::string_view text);

bool IsCastable(DType dtype);

// The two are equal, or both castable.
Cast CastBetween(DType from, DType to);

// Tells quantised weights, and their scales and zero points, from other floats, by name. Kernels
// expect them as they were stored.
class QuantisedParts {
 public:
  // `manifest` outlives this.
  explicit QuantisedParts(const Manifest& manifest);

  bool Has(std::string_view name) const;

 private:
  // Quantised tensors, and the modules that have one.
  absl::flat_hash_set<std::string_view> quantised_;
};

}  // namespace weightlift
