#include "loader/plan/read_volume.h"

namespace weightlift {
namespace {

// The bytes from `end`, an offset in the source at `index`, to the next byte that is read. 0 if
// that is too far for one read to run across.
uint64_t GapAfter(const Plan& plan, std::span<const Range> hulls, uint32_t index, uint64_t end) {
  const std::span<const Plan::Source> sources = plan.sources();
  end += sources[index].offset;
  for (const Plan::Source& next : sources.subspan(index + 1)) {
    const uint64_t gap = next.offset + hulls[next.form].begin - end;
    if (next.file != sources[index].file || gap > plan.max_gap_between()) break;
    if (!hulls[next.form].empty()) return gap;
  }
  return 0;
}

}  // namespace

uint64_t ReadVolume(const Plan& plan, std::span<const std::vector<Put>> puts) {
  const std::vector<Plan::Form>& forms = plan.forms();
  uint64_t bytes = 0;
  std::vector<Range> hulls(forms.size());  // From the first byte that is read to the last.
  for (size_t form = 0; form < forms.size(); ++form) {
    if (puts[form].empty()) continue;
    Range& hull = hulls[form];
    WantedRanges ranges(puts[form], plan.max_gap());
    for (Range range = ranges.Next(); !range.empty(); range = ranges.Next()) {
      hull = {.begin = hull.empty() ? range.begin : hull.begin, .end = range.end};
      bytes += forms[form].uses * range.size();
    }
  }
  for (size_t form = 0; form < forms.size(); ++form) {
    if (hulls[form].empty()) continue;
    const uint64_t end = hulls[form].end;
    for (const auto& [next, distance, sources] : forms[form].successors) {
      if (!hulls[next].empty()) {
        bytes += sources.size() * GapAfter(plan, hulls, sources.front(), end);
      } else if (distance + forms[next].bytes - end <= plan.max_gap_between()) {
        for (const uint32_t source : sources) bytes += GapAfter(plan, hulls, source, end);
      }
    }
  }
  return bytes;
}

}  // namespace weightlift
