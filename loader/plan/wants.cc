#include "loader/plan/wants.h"

#include <algorithm>
#include <tuple>

#include "absl/log/check.h"
#include "loader/plan/fills.h"

namespace weightlift {
namespace {

// Within a piece, a box is known by its first and its last byte.
// Copies of one box differ in a message only by their cast.
auto OrderOf(const StridedCopy& copy) {
  return std::tuple(copy.from, copy.SourceHull().end, copy.cast.from, copy.cast.to);
}

// The wants must not overlap.
std::vector<Want> MergedByHosts(std::vector<Want> wants) {
  bool alike = !wants.empty();
  uint64_t bytes = 0;
  uint64_t end = 0;
  for (const Want& want : wants) {
    alike = alike && std::ranges::equal(want.hosts, wants.front().hosts);
    bytes += want.copy.bytes();
    end = std::max(end, want.copy.SourceHull().end);
  }
  if (alike && bytes == end - wants.front().copy.from) {  // Such as a host's GPUs' columns.
    wants.resize(1);
    wants.front().copy.strides.clear();
    wants.front().copy.run_bytes = bytes;
  }
  std::vector<Want> merged;
  for (Want& want : wants) {
    Want* last = merged.empty() ? nullptr : &merged.back();
    if (last != nullptr && last->copy.contiguous() && want.copy.contiguous() &&
        last->copy.SourceHull().end == want.copy.from &&
        std::ranges::equal(last->hosts, want.hosts)) {
      last->copy.run_bytes += want.copy.run_bytes;
    } else {
      merged.push_back(std::move(want));
    }
  }
  return merged;
}

}  // namespace

std::span<const Want> Wants::Of(const Plan::Source& source) const {
  const SourceMap& source_map = plan_.source_map();
  const uint32_t kind = source_id_.has_value() ? source_map.KindOf(source.target) : 0;
  const std::scoped_lock lock(mutex_);
  const auto [known, is_new] = by_form_and_kind_.try_emplace(std::pair(source.form, kind));
  if (is_new) {
    known->second = WorkOut(
        source.form, source_id_.has_value() ? source_map.BoxesOf(*source_id_, kind) : nullptr);
  }
  return known->second;
}

const std::vector<Wants::Takers>& Wants::TakersOf(uint32_t spec) const {
  const auto [known, is_new] = by_spec_.try_emplace(spec);
  if (!is_new) return known->second;
  for (Replicas& replicas : ReplicasOf(plan_.plan().sharding().shard_specs[spec], devices_)) {
    std::vector<uint32_t> hosts;
    for (const uint32_t device : replicas.devices) {
      const uint32_t host = plan_.HostOf(device);
      if (hosts.empty() || hosts.back() != host) hosts.push_back(host);
    }
    known->second.push_back({std::move(replicas), std::move(hosts)});
  }
  return known->second;
}

std::vector<Want> Wants::WorkOut(uint32_t form, const std::vector<TensorBox>* boxes) const {
  const uint32_t target = plan_.plan().forms()[form].target;
  const Piece* piece = plan_.plan().forms()[form].piece;
  const std::vector<TensorBox> whole = {{piece->origin, piece->shape}};
  std::vector<Want> wants;
  for (const auto& [replicas, hosts] : TakersOf(plan_.plan().sharding().targets[target].spec)) {
    const std::optional<Fill> stored = PartIn(piece->origin, piece->shape, replicas.fill);
    if (!stored.has_value()) continue;
    for (const auto& [origin, extent] : boxes != nullptr ? *boxes : whole) {
      const std::optional<Fill> part = PartIn(origin, extent, *stored);
      if (!part.has_value()) continue;
      std::optional<StridedCopy> copy =
          CopyOfFill(*part, plan_.plan().TensorOf(target).dtype, *piece,
                     plan_.plan().CastOf(target), replicas.shard_shape);
      CHECK(copy.has_value()) << "both layouts were found to cut between bytes";
      wants.push_back({.copy = *std::move(copy),
                       .devices = replicas.devices,
                       .hosts = hosts,
                       .view = part->view_index()});
    }
  }
  std::ranges::sort(wants, {}, [](const Want& want) { return OrderOf(want.copy); });
  const bool may_overlap = !plan_.plan().ShardSpecOf(target).views.empty();
  if (detail_ == Detail::kHosts && !may_overlap) return MergedByHosts(std::move(wants));
  return wants;
}

std::vector<BlockCopy> Wants::In(uint64_t block) const {
  const Range range = plan_.RangeOf(block);
  std::vector<BlockCopy> block_copies;
  for (const Plan::Source& source : plan_.SourcesIn(block)) {
    const Range window{.begin = range.begin - std::min(range.begin, source.offset),
                       .end = range.end - source.offset};
    for (const Want& want : Of(source)) {
      if (want.copy.from >= window.end) break;
      if (want.copy.contiguous() && want.copy.from + want.copy.run_bytes <= window.begin) continue;
      Clip(want.copy, window, [&](StridedCopy part) {
        part.from = part.from + source.offset - range.begin;
        block_copies.push_back({.want = &want, .target = source.target, .copy = std::move(part)});
      });
    }
  }
  return block_copies;
}

std::vector<Range> RangesToRead(std::span<const BlockCopy> block_copies, const Plan& plan) {
  std::vector<Range> runs;
  for (const BlockCopy& block_copy : block_copies) {
    if (block_copy.copy.contiguous()) {
      runs.push_back(block_copy.copy.SourceHull());
      continue;
    }
    const StridedCopy bridged = Bridged(block_copy.copy, plan.max_gap());
    for (Range run = NextRun(bridged, 0); !run.empty(); run = NextRun(bridged, run.end)) {
      runs.push_back(run);
    }
  }
  std::ranges::sort(runs, {}, &Range::begin);
  std::vector<Range> ranges;
  for (const Range& run : runs) {
    if (ranges.empty() || run.begin > ranges.back().end + plan.max_gap_between())
      ranges.push_back(run);
    ranges.back().end = std::max(ranges.back().end, run.end);
  }
  return ranges;
}

}  // namespace weightlift
