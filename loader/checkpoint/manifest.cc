#include "loader/checkpoint/manifest.h"

#include <algorithm>
#include <limits>
#include <span>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/checkpoint/tiling.h"

namespace weightlift {
namespace {

constexpr uint64_t kMaxBytes = std::numeric_limits<int64_t>::max() / 8;

std::pair<uint32_t, uint64_t> Place(const Piece& piece) { return {piece.file, piece.offset}; }

// Tensors with no pieces come last.
std::pair<uint32_t, uint64_t> FirstPlace(const StoredTensor& tensor) {
  if (tensor.pieces.empty()) return {std::numeric_limits<uint32_t>::max(), 0};
  return Place(tensor.pieces.front());
}

absl::Status CheckTensor(const StoredTensor& tensor, std::span<const StoredFile> files) {
  if (!CheckedBits(tensor.dtype, tensor.shape)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the size of its shape ", FormatDims(tensor.shape), " overflows"));
  }
  for (const Piece& piece : tensor.pieces) {
    if (piece.file >= files.size()) return absl::InvalidArgumentError("a piece is in no file");
  }
  WL_RETURN_IF_ERROR(CheckTiling(tensor, files));
  for (const Piece& piece : tensor.pieces) {
    const uint64_t bits = ElementCount(piece.shape) * DTypeBits(tensor.dtype);
    if (bits % 8 != 0) return absl::InvalidArgumentError("a piece is not a whole number of bytes");
    const StoredFile& file = files[piece.file];
    if (piece.offset < file.header_bytes || piece.offset > file.size ||
        bits / 8 > file.size - piece.offset) {
      return absl::InvalidArgumentError(
          absl::StrCat("a piece lies outside the data of ", Printable(file.name)));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckNoSharedBytes(std::span<const StoredTensor> tensors) {
  struct Extent {
    std::pair<uint32_t, uint64_t> place;
    uint64_t end;
    const StoredTensor* tensor;
  };
  std::vector<Extent> extents;
  extents.reserve(tensors.size());
  for (const StoredTensor& tensor : tensors) {
    for (const Piece& piece : tensor.pieces) {
      const uint64_t bytes = ElementCount(piece.shape) * DTypeBits(tensor.dtype) / 8;
      extents.push_back({Place(piece), piece.offset + bytes, &tensor});
    }
  }
  if (!std::ranges::is_sorted(extents, {}, &Extent::place)) {
    std::ranges::sort(extents, {}, &Extent::place);
  }
  for (size_t i = 1; i < extents.size(); ++i) {
    const Extent& a = extents[i - 1];
    const Extent& b = extents[i];
    if (a.place.first == b.place.first && b.place.second < a.end) {
      return absl::InvalidArgumentError(absl::StrCat("tensors ", Quote(a.tensor->name), " and ",
                                                     Quote(b.tensor->name), " share bytes"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Manifest> Manifest::Create(std::vector<StoredFile> files,
                                          std::vector<StoredTensor> tensors) {
  WL_RETURN_IF_ERROR(CheckLimit("it", tensors.size(), kMaxTensors, "tensors"));
  Manifest manifest;
  absl::flat_hash_set<std::string_view> names;
  names.reserve(tensors.size());
  for (StoredTensor& tensor : tensors) {
    if (!names.insert(tensor.name).second) {
      return absl::InvalidArgumentError(absl::StrCat("two tensors are named ", Quote(tensor.name)));
    }
    std::ranges::sort(tensor.pieces, {}, Place);
    if (const absl::Status status = CheckTensor(tensor, files); !status.ok()) {
      return Annotate(status, absl::StrCat("tensor ", Quote(tensor.name)));
    }
    manifest.bytes_ += tensor.bytes();
    if (manifest.bytes_ > kMaxBytes) {
      return absl::InvalidArgumentError("the checkpoint's size overflows");
    }
  }
  WL_RETURN_IF_ERROR(CheckNoSharedBytes(tensors));
  if (!std::ranges::is_sorted(tensors, {}, FirstPlace)) {
    std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
      return std::pair(FirstPlace(tensor), std::string_view(tensor.name));
    });
  }
  manifest.files_ = std::move(files);
  manifest.tensors_ = std::move(tensors);
  return manifest;
}

}  // namespace weightlift
