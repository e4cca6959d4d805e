#include "loader/plan/wanted_ranges.h"

namespace weightlift {

WantedRanges::WantedRanges(std::span<const Put> puts, uint64_t max_gap) : max_gap_(max_gap) {
  sources_.reserve(puts.size());
  for (const Put& put : puts) sources_.push_back(Bridged(put.copy, max_gap));
}

Range WantedRanges::Next() {
  Range range;
  for (const StridedCopy& source : sources_) {
    const Range run = NextRun(source, position_);
    if (!run.empty() && (range.empty() || run.begin < range.begin)) range = run;
  }
  if (range.empty()) return range;
  do {
    position_ = range.end;
    for (const StridedCopy& source : sources_) {
      const Range run = NextRun(source, range.end);
      if (!run.empty() && run.begin - range.end <= max_gap_) range.end = run.end;
    }
  } while (range.end != position_);
  return range;
}

}  // namespace weightlift
