#include "python/engine/slab_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "base/fork_lock.h"
#include "base/status.h"
#include "base/units.h"

namespace weightlift {
namespace {

constexpr size_t kMostHoledSlabs = 2;

}  // namespace

absl::StatusOr<std::vector<HeldBytes>> SlabPool::Allocate(std::span<const Range> parts,
                                                          DeviceName device, Fallbacks& fallbacks) {
  // Half a huge page takes longer to fault in as small pages than a whole one does.
  const uint64_t end = parts.back().end;
  const uint64_t bytes =
      RoundUp(end, end % kHugePageBytes >= kHugePageBytes / 2 ? kHugePageBytes : kPageBytes);
  std::optional<HostMemory> memory;
  {
    const ForkLock no_fork;
    const std::scoped_lock lock(mutex_);
    const auto fit = std::ranges::find_if(spare_, [&](const HostMemory& spare) {
      return spare.span().size() >= end && spare.span().size() < end + kHugePageBytes;
    });
    if (fit != spare_.end()) {
      spare_bytes_ -= fit->span().size();
      memory = std::move(*fit);
      spare_.erase(fit);
    }
  }
  if (!memory.has_value()) {
    // A page more fits the next batch too, wherever that starts within its page.
    WL_ASSIGN_OR_RETURN(memory, HostMemory::Allocate(bytes + kPageBytes, fallbacks));
  }
  const auto slab = std::make_shared<Slab>(*std::move(memory));
  std::vector<HeldBytes> held;
  held.reserve(parts.size());
  for (const Range& part : parts) {
    held.push_back({.device = device});
    if (part.empty()) continue;
    ++slab->tensors;
    std::byte* start = slab->memory.span().data() + part.begin;
    held.back() = {.owner = {start, [pool = shared_from_this(), slab,
                                     part](void*) { pool->Drop(slab, part); }},
                   .device = device,
                   .address = std::bit_cast<Address>(start),
                   .size = part.size()};
  }
  return held;
}

void SlabPool::Drop(const std::shared_ptr<Slab>& slab, Range part) {
  const ForkLock no_fork;
  const std::scoped_lock lock(mutex_);
  if (--slab->tensors > 0) {
    slab->holes.push_back(part);
    if (slab->trimmed) return Trim(*slab);
    if (slab->holes.size() == 1) holed_.push_back(slab);
    if (holed_.size() <= kMostHoledSlabs) return;
    Trim(*holed_.front());
    return holed_.pop_front();
  }
  std::erase(holed_, slab);
  const uint64_t bytes = slab->memory.span().size();
  if (slab->trimmed || bytes > spare_limit_) return;
  for (spare_bytes_ += bytes; spare_bytes_ > spare_limit_; spare_.pop_front()) {
    spare_bytes_ -= spare_.front().span().size();
  }
  spare_.push_back(std::move(slab->memory));
}

void SlabPool::Trim(Slab& slab) {
  const std::span<std::byte> memory = slab.memory.span();
  // Else khugepaged would fill the holes again.
  if (!std::exchange(slab.trimmed, true)) madvise(memory.data(), memory.size(), MADV_NOHUGEPAGE);
  std::ranges::sort(slab.holes, {}, &Range::begin);
  for (auto next = slab.holes.begin(); next != slab.holes.end();) {
    Range hole = *next;
    for (++next; next != slab.holes.end() && next->begin == hole.end; ++next) hole.end = next->end;
    const Range pages{RoundUp(hole.begin, kPageBytes), RoundDown(hole.end, kPageBytes)};
    if (!pages.empty()) madvise(memory.data() + pages.begin, pages.size(), MADV_DONTNEED);
  }
  slab.holes.clear();
}

void SlabPool::Close() {
  const ForkLock no_fork;
  const std::scoped_lock lock(mutex_);
  spare_limit_ = spare_bytes_ = 0;
  spare_.clear();
  for (const std::shared_ptr<Slab>& slab : std::exchange(holed_, {})) Trim(*slab);
}

}  // namespace weightlift
