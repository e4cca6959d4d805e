#include "job/update/slices.h"

#include <algorithm>
#include <optional>

#include "base/status.h"
#include "job/update/wire.h"
#include "loader/checkpoint/messages.h"
#include "loader/layout/casting.h"

namespace weightlift {
namespace {

constexpr uint64_t kSliceAlignment = 64;

Dims InWholeBytes(Dims dims, DType dtype) {
  if (dtype == DType::kF4) dims.back() /= 2;
  return dims;
}

uint32_t WidthOf(DType dtype) { return (DTypeBits(dtype) + 7) / 8; }

bool Fits(const Slice& slice, const StoredTensor& tensor) {
  const bool can_cast = IsCastable(slice.dtype) && IsCastable(tensor.dtype) &&
                        WidthOf(slice.dtype) <= WidthOf(tensor.dtype);
  if (slice.origin.size() != tensor.shape.size() || slice.shape.size() != tensor.shape.size() ||
      (slice.dtype != tensor.dtype && !can_cast))
    return false;
  for (size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    if (slice.shape[dim] == 0 || slice.shape[dim] > tensor.shape[dim] ||
        slice.origin[dim] > tensor.shape[dim] - slice.shape[dim])
      return false;
  }
  return true;
}

// Cuts a strided array into chunks, which follow each other in row-major order.
void AddChunks(const SlicePlan::Chunk& like, uint64_t offset, std::span<const uint64_t> shape,
               std::span<const uint64_t> strides, SlicePlan& plan) {
  const uint64_t bytes = ElementCount({shape.begin(), shape.end()}) * like.element_bytes;
  const uint64_t length = shape.empty() ? 1 : shape.front();
  const uint64_t step = shape.empty() ? 0 : strides.front() * like.wanted.element_bytes();
  const uint64_t at_once = kUpdateChunkBytes / (bytes / length);
  for (uint64_t done = 0; done < length; done += std::max<uint64_t>(at_once, 1)) {
    if (at_once == 0) {
      AddChunks(like, offset + done * step, shape.subspan(1), strides.subspan(1), plan);
      continue;
    }
    const uint64_t count = std::min(at_once, length - done);
    SlicePlan::Chunk& chunk = plan.chunks.emplace_back(like);
    chunk.at = plan.file_bytes;
    chunk.bytes = bytes / length * count;
    chunk.wanted.set_index(plan.chunks.size() - 1);
    chunk.wanted.set_offset(offset + done * step);
    chunk.wanted.mutable_shape()->Assign(shape.begin(), shape.end());
    chunk.wanted.mutable_strides()->Assign(strides.begin(), strides.end());
    if (!shape.empty()) chunk.wanted.set_shape(0, count);
    plan.file_bytes += chunk.bytes;
    plan.chunk_bytes += chunk.bytes;
  }
}

// Adds what `piece` has of the plan's last slice, if anything.
void AddOverlap(const Slice& slice, const StoredTensor& tensor, const Piece& piece,
                SlicePlan& plan) {
  const Dims wanted = InWholeBytes(slice.origin, tensor.dtype);
  const Dims held = InWholeBytes(piece.origin, tensor.dtype);
  const Dims held_shape = InWholeBytes(piece.shape, tensor.dtype);
  StoredTensor& own = plan.tensors.back();
  Piece overlap = {
      .offset = plan.file_bytes, .origin = Dims(held.size()), .shape = Dims(held.size())};
  Dims strides(held.size());
  uint64_t first = 0;
  uint64_t stride = 1;
  for (size_t dim = held.size(); dim-- > 0; stride *= held_shape[dim]) {
    const uint64_t begin = std::max(wanted[dim], held[dim]);
    const uint64_t end = std::min(wanted[dim] + own.shape[dim], held[dim] + held_shape[dim]);
    if (begin >= end) return;
    overlap.origin[dim] = begin - wanted[dim];
    overlap.shape[dim] = end - begin;
    strides[dim] = stride;
    first += (begin - held[dim]) * stride;
  }
  SlicePlan::Chunk like = {
      .rank = piece.file, .tensor = slice.tensor, .element_bytes = WidthOf(slice.dtype)};
  const Cast cast = CastBetween(tensor.dtype, slice.dtype);
  like.wanted.set_element_bytes(WidthOf(tensor.dtype));
  like.wanted.set_cast_from(static_cast<uint32_t>(cast.from));
  like.wanted.set_cast_to(static_cast<uint32_t>(cast.to));
  AddChunks(like, piece.offset + first * WidthOf(tensor.dtype), overlap.shape, strides, plan);
  own.pieces.push_back(std::move(overlap));
}

}  // namespace

absl::StatusOr<SlicePlan> SlicePlan::Create(const Manifest& published,
                                            std::span<const Slice> slices) {
  SlicePlan plan;
  for (const Slice& slice : slices) {
    if (slice.tensor >= published.tensors().size() ||
        !Fits(slice, published.tensors()[slice.tensor])) {
      return Refusal("a slice is not part of a published tensor");
    }
    const StoredTensor& tensor = published.tensors()[slice.tensor];
    plan.file_bytes = CeilDiv(plan.file_bytes, kSliceAlignment) * kSliceAlignment;
    plan.tensors.push_back({absl::StrCat(plan.tensors.size()),
                            slice.dtype == DType::kF4 ? DType::kU8 : slice.dtype,
                            InWholeBytes(slice.shape, slice.dtype)});
    for (const Piece& piece : tensor.pieces) AddOverlap(slice, tensor, piece, plan);
  }
  return plan;
}

}  // namespace weightlift
