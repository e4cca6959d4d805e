#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace weightlift {

namespace v1 {
class Timeline;
}  // namespace v1

using Instant = std::chrono::steady_clock::time_point;

// How many spans each timeline of a load with this many hosts may have.
size_t MaxSpansFor(size_t hosts);

// A log of trace spans in bounded memory. When it is full, it merges those of one track and kind
// that began at about the same time, so it covers the whole load and loses no byte. For one thread
// at a time.
class SpanLog {
 public:
  // One span, or `count` that were merged.
  struct Entry {
    uint32_t track = 0;
    // A string literal, since it is not copied.
    std::string_view kind;
    Instant begin;
    Instant end;
    uint64_t bytes = 0;
    std::optional<uint32_t> to_host;
    uint64_t count = 1;
  };

  // `max_spans` holds as long as it is over twice the number of pairs of a track and a kind.
  explicit SpanLog(size_t max_spans) : max_spans_(max_spans) {}

  // The index of the track with this name, which is added if it is new.
  uint32_t TrackNamed(std::string_view name);
  void Add(const Entry& entry);

  // Times are those of the steady clock.
  void Export(v1::Timeline& timeline) const;

 private:
  void Coarsen();

  size_t max_spans_;
  std::chrono::nanoseconds grain_ = std::chrono::microseconds(100);
  std::vector<std::string> tracks_;
  std::vector<Entry> entries_;
};

}  // namespace weightlift
