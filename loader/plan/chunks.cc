#include "loader/plan/chunks.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

namespace weightlift {
namespace {

// With one side, given by its two members, laid out without gaps from `offset` on.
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

Parcel::Parcel(std::vector<const Portion*> portions)
    : portions_(std::move(portions)), hull_(portions_.front()->copy.SourceHull()) {
  for (const Portion* portion : portions_) {
    const Range hull = portion->copy.SourceHull();
    hull_ = {std::min(hull_.begin, hull.begin), std::max(hull_.end, hull.end)};
    bytes_ += WireBytes(portion->copy);
  }
  bytes_ = std::min(bytes_, hull_.size());
}

std::vector<Portion> Parcel::Packing() const {
  std::vector<Portion> packing;
  uint64_t offset = 0;
  for (const Portion* portion : portions_) {
    StridedCopy& copy = packing.emplace_back(*portion).copy;
    if (!copy.cast.narrows()) copy.cast = {};
    copy = Densely(copy, offset, &StridedCopy::to, &Stride::to);
    offset += copy.ResultBytes();
  }
  return packing;
}

std::vector<Portion> Parcel::Unpacking() const {
  std::vector<Portion> unpacking;
  uint64_t offset = 0;
  for (const Portion* portion : portions_) {
    StridedCopy& copy = unpacking.emplace_back(*portion).copy;
    if (is_stretch()) {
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

std::vector<Consignment> Consign(std::span<const Portion> portions) {
  std::map<uint32_t, std::vector<const Portion*>> by_host;
  for (const Portion& portion : portions) {
    for (const uint32_t host : portion.want->hosts) by_host[host].push_back(&portion);
  }
  std::map<std::vector<const Portion*>, std::vector<uint32_t>> alike;
  for (auto& [host, wanted] : by_host) alike[std::move(wanted)].push_back(host);
  std::vector<Consignment> consignments;
  consignments.reserve(alike.size());
  for (auto& [wanted, hosts] : alike) consignments.push_back({Parcel(wanted), std::move(hosts)});
  return consignments;
}

}  // namespace weightlift
