#include "worker/exchange/payload.h"

#include <algorithm>
#include <array>

#include "base/status.h"
#include "loader/pipeline/planes.h"

namespace weightlift {
namespace {

absl::Status PutPlanes(const StridedCopy& copy, const std::byte* from, uint32_t label,
                       Address shard, CopyQueue& queue) {
  return ForEachPlaneOf(copy, from, shard + copy.to, [&](Plane plane) {
    plane.label = label;
    return queue.Put(plane);
  });
}

}  // namespace

Payload::Payload(Fragments fragments) : fragments_(fragments) {
  for (const std::span<const std::byte> fragment : fragments) {
    ends_.push_back((ends_.empty() ? 0 : ends_.back()) + fragment.size());
  }
}

size_t Payload::FragmentOf(uint64_t offset) const {
  return std::ranges::upper_bound(ends_, offset) - ends_.begin();
}

const std::byte* Payload::At(uint64_t offset) const {
  const size_t i = FragmentOf(offset);
  return fragments_[i].last(ends_[i] - offset).data();
}

void Payload::AddTo(Checksum& checksum, Range range) const {
  while (!range.empty()) {
    const uint64_t end = std::min(range.end, ends_[FragmentOf(range.begin)]);
    checksum.Add({At(range.begin), end - range.begin});
    range.begin = end;
  }
}

absl::Status Payload::Put(const StridedCopy& copy, uint32_t label, Address shard,
                          CopyQueue& queue) const {
  const Range hull = copy.SourceHull();
  absl::Status status;
  const auto put = [&](const StridedCopy& part) {
    status.Update(PutPlanes(part, At(part.from), label, shard, queue));
  };
  for (size_t i = FragmentOf(hull.begin); i < ends_.size(); ++i) {
    const Range fragment{ends_[i] - fragments_[i].size(), ends_[i]};
    if (fragment.begin >= hull.end) break;
    Clip(copy, fragment, [&](const StridedCopy& part) {
      const uint64_t end = part.SourceHull().end;
      if (end <= fragment.end) return put(part);
      const uint64_t last = end - copy.cast.unit();
      Clip(part, {0, last}, put);
      Clip(part, {last, end}, [&](const StridedCopy& element) {
        status.Update(PutBroken(element, label, shard, queue));
      });
    });
  }
  return status;
}

absl::Status Payload::PutBroken(const StridedCopy& element, uint32_t label, Address shard,
                                CopyQueue& queue) const {
  std::array<std::byte, FloatBytes(Float::kF32)> whole{};
  for (uint64_t i = 0; i < element.run_bytes; ++i) whole[i] = *At(element.from + i);
  WL_RETURN_IF_ERROR(PutPlanes(element, whole.data(), label, shard, queue));
  WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket ticket, queue.Mark());
  return queue.Wait(ticket);
}

}  // namespace weightlift
