// Which tensors are cast, and to what.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "loader/cast/cast.h"
#include "loader/checkpoint/manifest.h"

namespace weightlift {

// Reads "bf16", "F32" or "float16". Nothing for "" and "keep".
absl::StatusOr<std::optional<DType>> ParseCastType(std::string_view text);

bool IsCastable(DType dtype);

// `from` and `to` are equal, or both castable.
Cast CastBetween(DType from, DType to);

// The set of quantised weights, with their scales and zero points, told from other floats by name.
// Kernels expect them as they were stored.
class QuantisedParts {
 public:
  // `manifest` outlives this.
  explicit QuantisedParts(const Manifest& manifest);

  bool Has(std::string_view name) const;

 private:
  // Quantised tensors, and the modules that have one.
  absl::flat_hash_set<std::string_view> quantised_;
};

// The load's own cast, for tensors whose rule has no dtype.
struct CastOptions {
  // The type to cast to, as in LoadSpec. IsCastable holds for it.
  std::optional<DType> dtype;
  // F32 tensors with one of these in their name stay as stored.
  std::vector<std::string> keep_f32;
};

// Whether more of the weights' bytes are in narrower types than in F32. Whoever saved such a
// checkpoint left the F32 tensors so on purpose.
bool IsMostlyNarrower(const Manifest& manifest);

// Whether the tensor is F32, and its name says that narrowing it would change the model.
bool NeedsF32(const StoredTensor& tensor, const CastOptions& options);

}  // namespace weightlift
