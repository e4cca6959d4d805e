#include "loader/layout/join.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/limits.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/tiling.h"

namespace weightlift {
namespace {

std::pair<uint64_t, uint32_t> PositionOf(const JoinPart& part) { return {part.index, part.part}; }

std::string Describe(const StoredTensor& tensor) {
  return absl::StrCat(Quote(tensor.name), " is ", DTypeName(tensor.dtype), " ",
                      FormatDims(tensor.shape));
}

absl::Status Missing(const v1::Rule& rule, uint64_t index, uint32_t part) {
  std::string what = rule.has_stack() ? absl::StrCat("index ", index) : "";
  if (rule.has_concat()) {
    what = absl::StrCat("part ", Quote(rule.concat().order(static_cast<int>(part))),
                        what.empty() ? "" : " of ", what);
  }
  return Refusal("no tensor is its ", what);
}

// `parts` is sorted. Each position must be there once.
absl::Status CheckComplete(const v1::Rule& rule, std::span<const JoinPart> parts, size_t width) {
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i > 0 && PositionOf(parts[i]) == PositionOf(parts[i - 1])) {
      return Refusal(
          Quote(parts[i - 1].tensor->name), " and ", Quote(parts[i].tensor->name),
          " would take the same place; tell them apart with 'rename', 'concat' or 'stack'");
    }
    if (parts[i].index != i / width || parts[i].part != i % width) {
      return Missing(rule, i / width, i % width);
    }
  }
  const uint64_t whole = parts.size() / width;
  if (parts.size() % width != 0 || whole < rule.stack().count()) {
    return Missing(rule, whole, parts.size() % width);
  }
  if (rule.stack().has_count() && whole > rule.stack().count()) {
    return Refusal("it has ", whole, " tensors to stack, not ", rule.stack().count());
  }
  return absl::OkStatus();
}

// Works out the shape of one level of the stack, in which the seams' dimension is `dim`.
absl::StatusOr<Dims> LevelShape(std::span<const JoinPart> parts, size_t width, size_t dim,
                                Seams& seams) {
  const StoredTensor& first = *parts.front().tensor;
  Dims shape = first.shape;
  for (size_t i = 0; i < parts.size(); ++i) {
    const StoredTensor& tensor = *parts[i].tensor;
    const StoredTensor& model = i < width ? first : *parts[i % width].tensor;
    Dims expected = model.shape;
    const bool adds = i < width && width > 1 && tensor.shape.size() == expected.size();
    if (adds) expected[dim] = tensor.shape[dim];
    if (tensor.dtype != first.dtype || tensor.shape != expected) {
      return Refusal(Describe(model), ", but ", Describe(tensor));
    }
    if (!adds) continue;
    seams.sizes.push_back(tensor.shape[dim]);
    if (i > 0 && __builtin_add_overflow(shape[dim], tensor.shape[dim], &shape[dim])) {
      return Refusal("its size overflows");
    }
  }
  return shape;
}

}  // namespace

absl::StatusOr<uint32_t> ResolveDim(int64_t dim, size_t rank) {
  const int64_t resolved = dim < 0 ? dim + static_cast<int64_t>(rank) : dim;
  if (resolved >= 0 && std::cmp_less(resolved, rank)) return resolved;
  return Refusal("it has no dimension ", dim, "; narrow the pattern, or set 'min_dims'");
}

absl::StatusOr<Joined> JoinTensors(const v1::Rule& rule, std::string name,
                                   std::vector<JoinPart> parts) {
  std::ranges::stable_sort(parts, {}, PositionOf);
  const size_t width = std::max(1, rule.concat().order_size());
  WL_RETURN_IF_ERROR(CheckComplete(rule, parts, width));

  const StoredTensor& first = *parts.front().tensor;
  const uint32_t added = rule.has_stack() ? 1 : 0;
  Joined joined{.tensor = {.name = std::move(name), .dtype = first.dtype}};
  Seams& seams = joined.seams;
  if (rule.has_concat()) {
    WL_ASSIGN_OR_RETURN(seams.dim, ResolveDim(rule.concat().dim(), first.shape.size() + added));
    if (seams.dim < added) return Refusal("dimension 0 is the stack's; concatenate along another");
  }
  Dims& shape = joined.tensor.shape;
  WL_ASSIGN_OR_RETURN(shape, LevelShape(parts, width, seams.dim - added, seams));
  if (rule.has_stack()) shape.insert(shape.begin(), parts.size() / width);
  WL_RETURN_IF_ERROR(CheckLimit("it", shape.size(), kMaxDimensions, "dimensions"));
  if (!CheckedBits(first.dtype, shape).has_value()) return Refusal("its size overflows");

  uint64_t seam = 0;
  for (const auto& [tensor, index, part] : parts) {
    seam = part == 0 ? 0 : seam + seams.sizes[part - 1];
    for (Piece piece : tensor->pieces) {
      if (rule.has_stack()) {
        piece.origin.insert(piece.origin.begin(), index);
        piece.shape.insert(piece.shape.begin(), 1);
      }
      if (seam > 0) piece.origin[seams.dim] += seam;
      joined.tensor.pieces.push_back(std::move(piece));
    }
  }
  return joined;
}

}  // namespace weightlift
