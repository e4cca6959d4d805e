// Cuts the boxes that a subscriber's rank wants into chunks. A pure function of its inputs.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "weightlift/internal/update.pb.h"

namespace weightlift {

// A box of a published tensor, and the type in which it travels, which is no wider than its own.
struct Slice {
  uint32_t tensor = 0;
  Dims origin;
  Dims shape;
  DType dtype = DType::kU8;
};

// Some slices, laid end to end as one file.
struct SlicePlan {
  // A part of a slice that one rank of the publisher has.
  struct Chunk {
    uint32_t rank = 0;
    uint32_t tensor = 0;
    // In the file.
    uint64_t at = 0;
    uint64_t bytes = 0;
    uint32_t element_bytes = 0;
    // It has no base.
    internal::WantedChunk wanted;
  };

  // No slice is empty.
  static absl::StatusOr<SlicePlan> Create(const Manifest& published, std::span<const Slice> slices);

  std::vector<Chunk> chunks;
  // Each slice is a tensor, named by its number. Pairs of F4 values are U8.
  std::vector<StoredTensor> tensors;
  uint64_t file_bytes = 0;
  uint64_t chunk_bytes = 0;
};

}  // namespace weightlift
