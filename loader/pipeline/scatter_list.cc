#include "loader/pipeline/scatter_list.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/status.h"
#include "loader/pipeline/block_reader.h"
#include "loader/pipeline/planes.h"

namespace weightlift {
namespace {

// Below this, a span of its own costs more than the copy that it saves.
constexpr uint64_t kShortestSpot = 16 * kKiB;

}  // namespace

ScatterList::ScatterList(Block block, Route route, std::byte* slot, DeviceKind kind,
                         std::span<const Address> regions)
    : block_(std::move(block)),
      route_(route),
      slot_(slot),
      kind_(kind),
      regions_(regions),
      window_(WindowOf(block_.range, route)) {
  uint64_t covered = window_.begin;
  for (const Spot& spot : FindFinalSpots()) {
    const Range range{.begin = std::max(spot.range.begin, covered), .end = spot.range.end};
    if (range.end < range.begin + kShortestSpot || scatter_.size() + 3 > kMaxScatter) continue;
    Append({covered, range.begin}, InSlot(covered));
    Append(range, spot.memory + (range.begin - spot.range.begin));
    in_place_bytes_ += range.size();
    covered = range.end;
  }
  Append({covered, window_.end}, InSlot(covered));
}

std::vector<ScatterList::Spot> ScatterList::FindFinalSpots() const {
  std::vector<Spot> spots;
  if (kind_ != DeviceKind::kCpu) return spots;
  std::vector<Range> needed_in_slot;
  for (const Put& put : block_.puts) {
    const Range hull = put.copy.SourceHull();
    auto* const to = std::bit_cast<std::byte*>(regions_[put.device] + put.copy.to);
    if (!IsPlain(put.copy)) {
      needed_in_slot.push_back(hull);
    } else if (!spots.empty() && spots.back().range.end == hull.begin &&
               spots.back().memory + spots.back().range.size() == to) {
      spots.back().range.end = hull.end;
    } else {
      spots.push_back({hull, to});
    }
  }
  const uint64_t alignment = route_ == Route::kDirect ? kPageBytes : 1;
  for (Spot& spot : spots) {
    const Range inner{RoundUp(spot.range.begin, alignment), RoundDown(spot.range.end, alignment)};
    spot = {inner, spot.memory + (inner.begin - spot.range.begin)};
  }
  std::erase_if(spots, [&](const Spot& spot) {
    return spot.range.end < spot.range.begin + kShortestSpot ||
           std::bit_cast<Address>(spot.memory) % alignment != 0 ||
           std::ranges::any_of(
               needed_in_slot,
               [&](Range hull) {
                 return hull.begin < spot.range.end && spot.range.begin < hull.end;
               });
  });
  std::ranges::stable_sort(spots, {}, [](const Spot& spot) { return spot.range.begin; });
  return spots;
}

void ScatterList::Append(Range range, std::byte* memory) {
  if (range.empty()) return;
  scatter_.emplace_back(memory, range.size());
  ends_.push_back(range.end);
}

std::byte* ScatterList::InSlot(uint64_t offset) const {
  return slot_ + (offset - RoundDown(window_.begin, kPageBytes));
}

absl::Status ScatterList::ForEachPlane(PlaneSink sink) const {
  for (const Put& put : block_.puts) {
    WL_RETURN_IF_ERROR(IsPlain(put.copy) ? CopyRun(put, sink) : CopyFromSlot(put, sink));
  }
  return absl::OkStatus();
}

absl::Status ScatterList::CopyRun(const Put& put, PlaneSink sink) const {
  const Range run = put.copy.SourceHull();
  size_t span = std::ranges::upper_bound(ends_, run.begin) - ends_.begin();
  for (uint64_t at = run.begin; at < run.end; at = ends_[span++]) {
    const Plane plane{.from = scatter_[span].last(ends_[span] - at).data(),
                      .to = regions_[put.device] + put.copy.to + (at - run.begin),
                      .row_bytes = std::min(run.end, ends_[span]) - at};
    if (kind_ == DeviceKind::kCpu && std::bit_cast<Address>(plane.from) == plane.to) continue;
    WL_RETURN_IF_ERROR(sink(put.device, plane));
  }
  return absl::OkStatus();
}

absl::Status ScatterList::CopyFromSlot(const Put& put, PlaneSink sink) const {
  return ForEachPlaneOf(put.copy, InSlot(put.copy.from), regions_[put.device] + put.copy.to,
                        [&](Plane plane) {
                          plane.label = put.target;
                          return sink(put.device, plane);
                        });
}

}  // namespace weightlift
