#include "loader/plan/block_stream.h"

#include <algorithm>
#include <utility>

namespace weightlift {
namespace {

// Bounds the memory of a block full of tiny tensors.
constexpr size_t kEnoughPuts = 1024;

bool Continues(const StridedCopy& first, const StridedCopy& second) {
  return first.cast.none() && second.cast.none() && first.contiguous() && second.contiguous() &&
         first.from + first.run_bytes == second.from && first.to + first.run_bytes == second.to;
}

}  // namespace

std::optional<Block> BlockStream::Next() {
  if (!Refill()) return std::nullopt;
  Block block{.file = source_->file, .range = {.begin = pending_.begin, .end = pending_.begin}};
  latest_put_.assign(host_.devices().size(), std::nullopt);
  uint64_t limit = RoundDown(pending_.begin, kPageBytes) + host_.staging().block_bytes;
  // The page cache is filled fastest by whole huge pages.
  if (host_.staging().block_bytes >= 2 * kHugePageBytes) limit = RoundDown(limit, kHugePageBytes);
  do {
    if (source_->offset < limit && limit < pending_.end) {  // An element that is cast stays whole.
      limit -= (limit - source_->offset) % host_.plan().CastOf(source_->target).unit();
    }
    Take(std::min(pending_.end, limit), block);
    if (block.puts.size() >= kEnoughPuts)
      limit = std::min(limit, RoundUp(block.range.end, kPageBytes));
  } while (block.range.end < limit && Refill() && source_->file == block.file &&
           pending_.begin == block.range.end);
  return block;
}

bool BlockStream::Refill() {
  const std::vector<Plan::Source>& sources = host_.plan().sources();
  while (pending_.empty()) {
    const Range next = ranges_.Next();
    if (next.empty()) {
      if (next_source_ == sources.size() || sources[next_source_].target >= limit_) return false;
      source_ = &sources[next_source_++];
      ranges_ = WantedRanges(host_.PutsOf(*source_), host_.plan().max_gap());
      continue;
    }
    const uint64_t begin = source_->offset + next.begin;
    const bool joins =
        file_ == source_->file && begin - pending_.end <= host_.plan().max_gap_between();
    pending_ = {.begin = joins ? pending_.end : begin, .end = source_->offset + next.end};
    file_ = source_->file;
  }
  return true;
}

void BlockStream::Take(uint64_t end, Block& block) {
  // No copy may span two of the caller's allocations, even if they lie side by side.
  const bool merges = !host_.plan().options().callers_memory;
  for (const Put& put : host_.PutsOf(*source_)) {
    StridedCopy copy = put.copy;
    copy.from += source_->offset;
    copy.to += placement_.Offset(source_->target, put.device, put.view);
    Clip(copy, {.begin = pending_.begin, .end = end}, [&](StridedCopy part) {
      std::optional<size_t>& latest = latest_put_[put.device];
      if (merges && latest.has_value() && Continues(block.puts[*latest].copy, part)) {
        block.puts[*latest].copy.run_bytes += part.run_bytes;
      } else {
        latest = block.puts.size();
        block.puts.push_back(
            {.device = put.device, .copy = std::move(part), .target = source_->target});
      }
    });
  }
  block.range.end = pending_.begin = end;
}

}  // namespace weightlift
