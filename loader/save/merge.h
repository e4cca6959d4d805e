// From what each rank holds to the whole tensors of a save.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "weightlift/internal/save.pb.h"

namespace weightlift {

// A tensor of a save, and where its parts are.
struct SavedTensor {
  // A box, and each rank that can give it.
  struct Part {
    // One rank's copy.
    struct Copy {
      uint32_t rank = 0;
      uint64_t offset = 0;
    };
    Dims origin;
    Dims shape;
    // Not empty. The first is the one that is read.
    std::vector<Copy> copies;
  };

  std::string name;
  DType held = DType::kU8;
  DType stored = DType::kU8;
  bool keeps_dtype = false;
  // As in HeldTensors.
  Dims shape;
  std::vector<Part> parts;

  uint64_t element_bytes() const { return (DTypeBits(stored) + 7) / 8; }
  uint64_t bytes() const { return ElementCount(shape) * element_bytes(); }
  // As a manifest of the ranks' live files has it. A pair of F4 values is a U8 there.
  StoredTensor AsSource() const;
};

// The tensors of a save, in the order in which the ranks list them.
struct MergedTensors {
  std::vector<SavedTensor> tensors;
  std::vector<StoredFile> live_files;  // By rank.
  std::vector<std::string> kept_f32;
};

// INVALID_ARGUMENT unless the ranks agree on each tensor, and between them hold all of it. `dtype`
// casts as it would in a load beside this `config`, which may be empty. `verb` is for errors.
absl::StatusOr<MergedTensors> MergeHeld(std::span<const internal::HeldTensors> ranks,
                                        const std::string& dtype, const std::string& config,
                                        std::string_view verb = "save");

}  // namespace weightlift
