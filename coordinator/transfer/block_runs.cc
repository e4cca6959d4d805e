#include "coordinator/transfer/block_runs.h"

#include <algorithm>
#include <ranges>

namespace weightlift {

BlockRuns::BlockRuns(const std::vector<Range>& runs) {
  for (const Range run : runs) Append(run);
}

BlockRuns BlockRuns::FromWire(const internal::Blocks& wire, uint64_t limit) {
  BlockRuns runs;
  for (int i = 0; i + 1 < wire.runs_size(); i += 2) {
    runs.Append({wire.runs(i), std::min(wire.runs(i + 1), limit)});
  }
  return runs;
}

void BlockRuns::ToWire(internal::Blocks& wire) const {
  for (const Range run : runs_) {
    wire.add_runs(run.begin);
    wire.add_runs(run.end);
  }
}

void BlockRuns::Append(Range run) {
  if (!empty()) run.begin = std::max(run.begin, limit());
  if (run.empty()) return;
  if (!empty() && run.begin == limit()) {
    runs_.back().end = run.end;
  } else {
    runs_.push_back(run);
  }
}

void BlockRuns::Append(const BlockRuns& other) {
  for (const Range run : other.runs_) Append(run);
}

uint64_t BlockRuns::CountFrom(uint64_t block) const {
  uint64_t count = 0;
  for (const Range run : runs_) count += run.end - std::clamp(block, run.begin, run.end);
  return count;
}

BlockRuns BlockRuns::Within(Range bounds) const {
  BlockRuns within;
  for (const Range run : runs_) {
    within.Append({std::max(run.begin, bounds.begin), std::min(run.end, bounds.end)});
  }
  return within;
}

BlockRuns BlockRuns::Last(uint64_t count) const {
  for (const Range run : std::views::reverse(runs_)) {
    if (count <= run.size()) return From(run.end - count);
    count -= run.size();
  }
  return *this;
}

std::map<uint32_t, BlockRuns> BlockRuns::ByFile(const ExchangePlan& plan) const {
  std::map<uint32_t, BlockRuns> by_file;
  for (Range run : runs_) {
    while (!run.empty()) {
      const uint32_t file = plan.FileOf(run.begin);
      const uint64_t end = std::min(run.end, plan.BlocksOf(file).end);
      by_file[file].Append({run.begin, end});
      run.begin = end;
    }
  }
  return by_file;
}

}  // namespace weightlift
