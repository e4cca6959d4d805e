// The one way in which weights are read from storage.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <utility>

#include "absl/status/statusor.h"
#include "loader/plan/strided_copy.h"
#include "loader/storage/storage.h"
#include "weightlift/v1/report.pb.h"

namespace weightlift {

// Bytes read from storage, by route.
struct ReadCounts {
  uint64_t cached = 0;
  uint64_t direct = 0;
  uint64_t buffered = 0;

  uint64_t total() const { return cached + direct + buffered; }
  ReadCounts& operator+=(const ReadCounts& more);
  void Report(v1::HostReport& report) const;
};

// What a read of `range` fills: whole pages on the direct route, and else just that range.
Range WindowOf(Range range, Route route);

// One thread's reads, each by the fastest route. Destruction waits for those in flight.
class BlockReader {
 public:
  // Up to `depth` reads may be in flight, which `stop` gives up where the storage can. Without
  // `direct`, none bypasses the page cache. The storage and the fallbacks outlive the reader.
  BlockReader(Storage& storage, int depth, bool direct, Fallbacks& fallbacks, std::stop_token stop)
      : storage_(storage),
        depth_(depth),
        direct_(direct),
        fallbacks_(fallbacks),
        stop_(std::move(stop)) {}

  Route RouteFor(const File& file, Range range) const;

  // Starts to fill `into` from `window`. On the cached route the read is done on return. On any
  // other, Wait gives `tag`, which is below the depth and not in flight.
  absl::Status Start(int tag, const File& file, Route route, Range window, Scatter into);

  // Waits for a read in flight, and returns its tag. After an error, the reader is only good for
  // destruction.
  absl::StatusOr<int> Wait();

  int in_flight() const { return in_flight_; }

  // What it has read since the last call.
  ReadCounts TakeCounts() { return std::exchange(counts_, {}); }

 private:
  Storage& storage_;
  const int depth_;
  const bool direct_;
  Fallbacks& fallbacks_;
  const std::stop_token stop_;
  ReadCounts counts_;
  int in_flight_ = 0;
  std::unique_ptr<ReadQueue> queue_;  // Made on first use.
  std::optional<std::stop_callback<std::function<void()>>> abort_;
};

}  // namespace weightlift
