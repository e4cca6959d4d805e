#include "loader/pipeline/block_reader.h"

#include <algorithm>

#include "base/totals.h"
#include "base/units.h"

namespace weightlift {

ReadCounts& ReadCounts::operator+=(const ReadCounts& more) {
  cached += more.cached;
  direct += more.direct;
  buffered += more.buffered;
  return *this;
}

void ReadCounts::Report(v1::HostReport& report) const {
  report.set_storage_bytes(total());
  report.set_cached_bytes(cached);
  report.set_direct_bytes(direct);
  report.set_buffered_bytes(buffered);
}

Range WindowOf(Range range, Route route) {
  if (route != Route::kDirect) return range;
  return {RoundDown(range.begin, kPageBytes), RoundUp(range.end, kPageBytes)};
}

Route BlockReader::RouteFor(const File& file, Range range) const {
  const Route route = file.RouteFor(range.begin, range.size(), fallbacks_);
  return route == Route::kDirect && !direct_ ? Route::kBuffered : route;
}

absl::Status BlockReader::Start(int tag, const File& file, Route route, Range window,
                                Scatter into) {
  const uint64_t bytes = std::min(window.end, file.size()) - window.begin;
  ProcessTotals& totals = Totals();
  const auto count = [&](uint64_t& own, std::atomic<uint64_t>& total) {
    own += bytes;
    (file.remote() ? totals.remote_bytes : total).fetch_add(bytes, std::memory_order_relaxed);
  };
  if (route == Route::kCached) {
    count(counts_.cached, totals.cached_bytes);
    return file.Read(window.begin, into);
  }
  route == Route::kDirect ? count(counts_.direct, totals.direct_bytes)
                          : count(counts_.buffered, totals.buffered_bytes);
  if (queue_ == nullptr) {
    queue_ = storage_.NewQueue(depth_, fallbacks_);
    abort_.emplace(stop_, [this] { queue_->Abort(); });
  }
  ++in_flight_;
  return queue_->Submit(tag, file, route, window.begin, into);
}

absl::StatusOr<int> BlockReader::Wait() {
  --in_flight_;
  return queue_->Wait();
}

}  // namespace weightlift
