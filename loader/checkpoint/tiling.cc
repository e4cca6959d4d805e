#include "loader/checkpoint/tiling.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"

namespace weightlift {
namespace {

bool LiesWithin(const Piece& piece, const Dims& shape) {
  if (piece.origin.size() != shape.size() || piece.shape.size() != shape.size()) return false;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (piece.shape[d] == 0 || piece.origin[d] > shape[d] ||
        piece.shape[d] > shape[d] - piece.origin[d]) {
      return false;
    }
  }
  return true;
}

bool Intersect(const Piece& a, const Piece& b) {
  for (size_t d = 0; d < a.shape.size(); ++d) {
    if (a.origin[d] >= b.origin[d] + b.shape[d] || b.origin[d] >= a.origin[d] + a.shape[d]) {
      return false;
    }
  }
  return true;
}

std::string Describe(const Piece& piece, std::span<const StoredFile> files) {
  return absl::StrCat(FormatDims(piece.shape), " at ", FormatDims(piece.origin), " in ",
                      Printable(files[piece.file].name));
}

// The dimension across which the fewest pieces lie side by side.
size_t MostDividedDimension(const StoredTensor& tensor) {
  std::vector<double> depth(tensor.shape.size());
  for (const Piece& piece : tensor.pieces) {
    for (size_t d = 0; d < depth.size(); ++d) {
      depth[d] += static_cast<double>(piece.shape[d]) / static_cast<double>(tensor.shape[d]);
    }
  }
  return std::ranges::min_element(depth) - depth.begin();
}

// Sweeps along one dimension, so that only pieces that meet on it are compared.
absl::Status CheckDisjoint(const StoredTensor& tensor, std::span<const StoredFile> files) {
  std::vector<const Piece*> order;
  order.reserve(tensor.pieces.size());
  for (const Piece& piece : tensor.pieces) order.push_back(&piece);
  const bool scalar = tensor.shape.empty();
  const size_t d = scalar ? 0 : MostDividedDimension(tensor);
  if (!scalar) std::ranges::stable_sort(order, {}, [d](const Piece* p) { return p->origin[d]; });
  for (size_t i = 0; i < order.size(); ++i) {
    const Piece& a = *order[i];
    for (size_t j = i + 1; j < order.size(); ++j) {
      const Piece& b = *order[j];
      if (!scalar && b.origin[d] >= a.origin[d] + a.shape[d]) break;
      if (Intersect(a, b)) {
        return absl::InvalidArgumentError(
            absl::StrCat("its pieces overlap: ", Describe(a, files), " and ", Describe(b, files)));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::optional<uint64_t> CheckedBits(DType dtype, const Dims& shape) {
  if (std::ranges::find(shape, uint64_t{0}) != shape.end()) return 0;
  auto bits = static_cast<int64_t>(DTypeBits(dtype));
  for (const uint64_t size : shape) {
    if (__builtin_mul_overflow(bits, size, &bits)) return std::nullopt;
  }
  return bits;
}

absl::Status CheckTiling(const StoredTensor& tensor, std::span<const StoredFile> files) {
  // The sum is only used once the pieces are known to be disjoint, when it cannot have wrapped.
  uint64_t covered = 0;
  for (const Piece& piece : tensor.pieces) {
    if (!LiesWithin(piece, tensor.shape)) {
      return absl::InvalidArgumentError(absl::StrCat("its piece ", Describe(piece, files),
                                                     " is empty or outside its shape ",
                                                     FormatDims(tensor.shape)));
    }
    covered += ElementCount(piece.shape);
  }
  if (tensor.pieces.size() > 1) WL_RETURN_IF_ERROR(CheckDisjoint(tensor, files));
  if (const uint64_t all = ElementCount(tensor.shape); covered != all) {
    return absl::InvalidArgumentError(absl::StrCat("its pieces leave a gap: they cover ", covered,
                                                   " of the ", all, " elements of ",
                                                   FormatDims(tensor.shape)));
  }
  return absl::OkStatus();
}

}  // namespace weightlift
