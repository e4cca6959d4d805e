#include "loader/plan/chunks.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

namespace weightlift {
namespace {

// `copy` with the side that `start` and `pitch` select laid out without gaps from `offset` on.
StridedCopy Densely(StridedCopy copy, uint64_t offset, uint64_t StridedCopy::* start,
                    uint64_t Stride::* pitch) {
  copy.*start = offset;
  uint64_t bytes = pitch == &Stride::to ? copy.cast.ResultBytes(copy.run_bytes) : copy.run_bytes;
  for (Stride& stride : std::views::reverse(copy.strides)) {
    stride.*pitch = bytes;
    bytes *= stride.count;
  }
  while (!copy.contiguous() &&
         copy.cast.ResultBytes(copy.strides.back().from) == copy.strides.back().to) {
    copy.run_bytes *= copy.strides.back().count;
    copy.strides.pop_back();
  }
  return copy;
}

}  // namespace

Chunk::Chunk(std::vector<const BlockCopy*> block_copies)
    : block_copies_(std::move(block_copies)), hull_(block_copies_.front()->copy.SourceHull()) {
  for (const BlockCopy* block_copy : block_copies_) {
    const Range hull = block_copy->copy.SourceHull();
    hull_ = {std::min(hull_.begin, hull.begin), std::max(hull_.end, hull.end)};
    bytes_ += WireBytes(block_copy->copy);
  }
  bytes_ = std::min(bytes_, hull_.size());
}

std::vector<Range> Chunk::Runs(size_t most) const {
  if (is_contiguous()) return {hull_};
  std::vector<Range> runs;
  for (const BlockCopy* block_copy : block_copies_) {
    const StridedCopy& copy = block_copy->copy;
    if (!copy.contiguous() || copy.cast.narrows()) return {};
    if (runs.empty() || runs.back().end != copy.from) runs.push_back({.begin = copy.from});
    runs.back().end = copy.from + copy.run_bytes;
    if (runs.size() > most) return {};
  }
  return runs;
}

bool Chunk::IsReversible() const {
  return std::ranges::all_of(block_copies_, [&](const BlockCopy* block_copy) {
    return block_copy->copy.cast.none() || (block_copy->copy.cast.narrows() && !is_contiguous());
  });
}

std::vector<BlockCopy> Chunk::Packing() const {
  std::vector<BlockCopy> packing;
  uint64_t offset = 0;
  for (const BlockCopy* block_copy : block_copies_) {
    StridedCopy& copy = packing.emplace_back(*block_copy).copy;
    if (!copy.cast.narrows()) copy.cast = {};
    copy = Densely(copy, offset, &StridedCopy::to, &Stride::to);
    offset += copy.ResultBytes();
  }
  return packing;
}

std::vector<BlockCopy> Chunk::Unpacking() const {
  std::vector<BlockCopy> unpacking;
  uint64_t offset = 0;
  for (const BlockCopy* block_copy : block_copies_) {
    StridedCopy& copy = unpacking.emplace_back(*block_copy).copy;
    if (is_contiguous()) {
      copy.from -= hull_.begin;
    } else {
      if (copy.cast.narrows()) {
        copy.run_bytes = std::exchange(copy.cast, {}).ResultBytes(copy.run_bytes);
      }
      copy = Densely(copy, offset, &StridedCopy::from, &Stride::from);
    }
    offset += copy.bytes();
  }
  return unpacking;
}

std::vector<OutgoingChunk> SplitIntoChunks(std::span<const BlockCopy> block_copies) {
  if (block_copies.empty()) return {};
  const std::span<const uint32_t> first_hosts = block_copies.front().want->hosts;
  if (std::ranges::all_of(block_copies, [&](const BlockCopy& block_copy) {
        return std::ranges::equal(block_copy.want->hosts, first_hosts);
      })) {
    std::vector<const BlockCopy*> all;
    for (const BlockCopy& block_copy : block_copies) all.push_back(&block_copy);
    return {{Chunk(std::move(all)), {first_hosts.begin(), first_hosts.end()}}};
  }
  std::map<uint32_t, std::vector<const BlockCopy*>> by_host;
  for (const BlockCopy& block_copy : block_copies) {
    for (const uint32_t host : block_copy.want->hosts) by_host[host].push_back(&block_copy);
  }
  std::map<std::vector<const BlockCopy*>, std::vector<uint32_t>> alike;
  for (auto& [host, wanted] : by_host) alike[std::move(wanted)].push_back(host);
  std::vector<OutgoingChunk> outgoing_chunks;
  outgoing_chunks.reserve(alike.size());
  for (auto& [wanted, hosts] : alike) outgoing_chunks.push_back({Chunk(wanted), std::move(hosts)});
  return outgoing_chunks;
}

}  // namespace weightlift
