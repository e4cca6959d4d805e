// Copies of boxes between row-major arrays. A box stays strided: nothing lists its rows.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "base/range.h"
#include "loader/cast/cast.h"
#include "loader/checkpoint/dims.h"

namespace weightlift {

// One level of a copy: `count` repeats, `from` bytes apart in the source and `to` bytes apart in
// the destination.
struct Stride {
  uint64_t count = 1;
  uint64_t from = 0;
  uint64_t to = 0;
};

// A copy of a run of bytes, repeated along nested strides. Source runs rise and do not overlap.
struct StridedCopy {
  uint64_t from = 0;
  uint64_t to = 0;
  // Counts source bytes, before any cast. So does every field but `to`, here and in the strides.
  uint64_t run_bytes = 0;
  // Outermost first. Each count is at least 2.
  absl::InlinedVector<Stride, 1> strides;
  Cast cast;

  bool contiguous() const { return strides.empty(); }
  uint64_t bytes() const;
  uint64_t ResultBytes() const { return cast.ResultBytes(bytes()); }
  // The source range from the first byte that it reads to the last.
  Range SourceHull() const;
};

// Where a box lies in an array.
struct BoxIn {
  const Dims& shape;
  const Dims& origin;
  // In elements. Empty for a row-major array, which a source must be.
  std::span<const uint64_t> strides;
};

// The copy of a non-empty box of elements of `bits`, with as few strides as can be. Nothing if a
// run would start or end inside a byte.
std::optional<StridedCopy> CopyOfBox(const Dims& extent, uint64_t bits, BoxIn from, BoxIn to);

// Emits, in order, copies that together do just the part of `copy` that reads within `window`:
// at most two for each stride, and one more. An element that is cast is never divided: it goes with
// its first byte, and so may run past the window's end.
void Clip(const StridedCopy& copy, Range window, absl::FunctionRef<void(StridedCopy)> emit);

// The same source, with the gaps of up to `max_gap` between runs filled. Not for copying.
StridedCopy Bridged(StridedCopy copy, uint64_t max_gap);

// The source bytes of the first run that ends after `position`, from there on. Empty if none does.
Range NextRun(const StridedCopy& copy, uint64_t position);

}  // namespace weightlift
