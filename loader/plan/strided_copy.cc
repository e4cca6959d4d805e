#include "loader/plan/strided_copy.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace weightlift {
namespace {

// The repeats [first, last) of the outermost stride.
StridedCopy Repeats(const StridedCopy& copy, uint64_t first, uint64_t last) {
  StridedCopy part = copy;
  Stride& outer = part.strides.front();
  part.from += first * outer.from;
  part.to += first * outer.to;
  outer.count = last - first;
  if (outer.count == 1) part.strides.erase(part.strides.begin());
  return part;
}

}  // namespace

uint64_t StridedCopy::bytes() const {
  uint64_t total = run_bytes;
  for (const Stride& stride : strides) total *= stride.count;
  return total;
}

Range StridedCopy::SourceHull() const {
  uint64_t end = from + run_bytes;
  for (const Stride& stride : strides) end += (stride.count - 1) * stride.from;
  return {.begin = from, .end = end};
}

std::optional<StridedCopy> CopyOfBox(const Dims& extent, uint64_t bits, BoxIn from, BoxIn to) {
  // In bits, and innermost first, until the end.
  StridedCopy copy{.run_bytes = bits};
  uint64_t from_step = bits;
  uint64_t to_step = bits;
  for (size_t dim = extent.size(); dim-- > 0;) {
    if (!to.strides.empty()) to_step = to.strides[dim] * bits;
    copy.from += from.origin[dim] * from_step;
    copy.to += to.origin[dim] * to_step;
    Stride* inner = copy.strides.empty() ? nullptr : &copy.strides.back();
    if (inner == nullptr && from_step == copy.run_bytes && to_step == copy.run_bytes) {
      copy.run_bytes *= extent[dim];
    } else if (inner != nullptr && from_step == inner->count * inner->from &&
               to_step == inner->count * inner->to) {
      inner->count *= extent[dim];
    } else if (extent[dim] > 1) {
      copy.strides.push_back({.count = extent[dim], .from = from_step, .to = to_step});
    }
    from_step *= from.shape[dim];
    to_step *= to.shape[dim];
  }
  std::ranges::reverse(copy.strides);

  bool whole_bytes = true;
  const auto to_bytes = [&](uint64_t& value) {
    whole_bytes = whole_bytes && value % 8 == 0;
    value /= 8;
  };
  to_bytes(copy.from);
  to_bytes(copy.to);
  to_bytes(copy.run_bytes);
  for (Stride& stride : copy.strides) {
    to_bytes(stride.from);
    to_bytes(stride.to);
  }
  if (!whole_bytes) return std::nullopt;
  return copy;
}

void Clip(const StridedCopy& copy, Range window, absl::FunctionRef<void(StridedCopy)> emit) {
  const Range hull = copy.SourceHull();
  window = {.begin = std::max(window.begin, hull.begin), .end = std::min(window.end, hull.end)};
  if (window.empty()) return;
  if (window == hull) return emit(copy);
  if (copy.contiguous()) {
    const Range part{.begin = RoundUp(window.begin - copy.from, copy.cast.unit()),
                     .end = RoundUp(window.end - copy.from, copy.cast.unit())};
    if (part.empty()) return;
    return emit({.from = copy.from + part.begin,
                 .to = copy.to + copy.cast.ResultBytes(part.begin),
                 .run_bytes = part.size(),
                 .cast = copy.cast});
  }
  // The window holds some repeats whole, and may cut into one on either side of them.
  const Stride& outer = copy.strides.front();
  const uint64_t repeat_bytes = hull.size() - (outer.count - 1) * outer.from;
  const uint64_t reach = window.end - copy.from;
  const uint64_t first_whole = CeilDiv(window.begin - copy.from, outer.from);
  const uint64_t last_whole =
      std::max(first_whole, reach < repeat_bytes ? 0 : (reach - repeat_bytes) / outer.from + 1);
  if (first_whole > 0) Clip(Repeats(copy, first_whole - 1, first_whole), window, emit);
  if (last_whole > first_whole) emit(Repeats(copy, first_whole, last_whole));
  if (last_whole < outer.count) Clip(Repeats(copy, last_whole, last_whole + 1), window, emit);
}

StridedCopy Bridged(StridedCopy copy, uint64_t max_gap) {
  // Gaps only grow from the innermost stride outwards.
  while (!copy.contiguous() && copy.strides.back().from - copy.run_bytes <= max_gap) {
    copy.run_bytes += (copy.strides.back().count - 1) * copy.strides.back().from;
    copy.strides.pop_back();
  }
  return copy;
}

Range NextRun(const StridedCopy& copy, uint64_t position) {
  Range run = copy.SourceHull();
  if (position >= run.end) return {};
  for (const Stride& stride : copy.strides) {
    const uint64_t repeat_bytes = run.size() - (stride.count - 1) * stride.from;
    const uint64_t first_end = run.begin + repeat_bytes;
    const uint64_t passed = position < first_end ? 0 : (position - first_end) / stride.from + 1;
    run.begin += passed * stride.from;
    run.end = run.begin + repeat_bytes;
  }
  return {.begin = std::max(run.begin, position), .end = run.end};
}

}  // namespace weightlift
