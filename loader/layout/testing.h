#pragma once

#include <string>
#include <utility>
#include <vector>

#include "loader/checkpoint/manifest.h"

namespace weightlift {

// A tensor of a test's manifest. It has no data.
struct TensorSpec {
  std::string name;
  Dims shape;
  DType dtype = DType::kF32;
};

// The manifest of one file that holds these tensors, in order, after a header of `header_bytes`.
inline Manifest ManifestOf(const std::vector<TensorSpec>& specs, uint64_t header_bytes = 64) {
  std::vector<StoredTensor> tensors;
  uint64_t end = header_bytes;
  for (const TensorSpec& spec : specs) {
    StoredTensor tensor{.name = spec.name, .dtype = spec.dtype, .shape = spec.shape};
    if (tensor.bytes() > 0) {
      tensor.pieces = {{.offset = end, .origin = Dims(spec.shape.size()), .shape = spec.shape}};
    }
    end += tensor.bytes();
    tensors.push_back(std::move(tensor));
  }
  return Manifest::Create(
             {{.name = "model.safetensors", .size = end, .header_bytes = header_bytes}},
             std::move(tensors))
      .value();
}

}  // namespace weightlift
