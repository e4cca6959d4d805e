// The geometry of stored tensors, on numbers that are not yet trusted.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "loader/checkpoint/manifest.h"

namespace weightlift {

// The size in bits, unless it needs more than 63.
std::optional<uint64_t> CheckedBits(DType dtype, const Dims& shape);

// INVALID_ARGUMENT unless every element lies in exactly one piece and no piece is empty. The
// message leaves the tensor's name to the caller. The tensor's CheckedBits has a value, and its
// pieces' files are among `files`.
absl::Status CheckTiling(const StoredTensor& tensor, std::span<const StoredFile> files);

}  // namespace weightlift
