// What a checkpoint holds and where, validated.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "loader/checkpoint/dims.h"
#include "loader/checkpoint/dtype.h"

namespace weightlift {

// One safetensors file of a checkpoint, as the scan found it.
struct StoredFile {
  // Relative to the checkpoint's folder.
  std::string name;
  uint64_t size = 0;
  // The length field and the JSON: where the data starts.
  uint64_t header_bytes = 0;

  // What a worker compares its own copy with: see verify.h.
  std::string identity;
  uint64_t header_hash = 0;
  // As File::remote, where it was scanned.
  bool remote = false;
  // It has a published hash, which it had not been seen to match.
  bool awaits_check = false;
  // The hash that the index records, as PublishedHash::Text, or empty.
  std::string recorded_hash;
  // For the live tensors of one host, which no other has: that host.
  std::optional<uint32_t> holder;
};

// A box of a tensor, stored row-major and contiguous. Never empty, and a whole number of bytes.
struct Piece {
  uint32_t file = 0;
  // From the start of the file.
  uint64_t offset = 0;
  Dims origin;
  Dims shape;
};

// A tensor of a checkpoint, and where its bytes are.
struct StoredTensor {
  std::string name;
  DType dtype = DType::kU8;
  Dims shape;
  // The pieces tile the tensor exactly. A tensor with no elements has none.
  absl::InlinedVector<Piece, 1> pieces;

  uint64_t bytes() const { return ElementCount(shape) * DTypeBits(dtype) / 8; }
};

// The validated list of a checkpoint's files and tensors, which all later stages trust.
class Manifest {
 public:
  // The only way to make one. INVALID_ARGUMENT unless names are unique, each tensor's pieces tile
  // it, pieces lie within their files' data and share no byte, and the checkpoint's size in bits
  // fits in 63 bits.
  static absl::StatusOr<Manifest> Create(std::vector<StoredFile> files,
                                         std::vector<StoredTensor> tensors);

  const std::vector<StoredFile>& files() const { return files_; }

  // In the order of their first pieces: by file, then by offset.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }

  // The size of all tensors, without headers.
  uint64_t bytes() const { return bytes_; }

 private:
  Manifest() = default;

  std::vector<StoredFile> files_;
  std::vector<StoredTensor> tensors_;
  uint64_t bytes_ = 0;
};

}  // namespace weightlift
