// Measures where a host's time goes during one load, and keeps its spans if a trace is asked for.
//
// Each thread of the load has a Track, and wraps what it does in a ScopedSpan:
//
//   Track track(recorder, ThreadRole::kReading, "lane 3");
//   { const ScopedSpan span(track, kReadActivity, bytes); ... }
//
// Without a trace, a span that is not a wait for work takes no lock that other threads use.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "loader/diagnosis/sleep_gauge.h"
#include "loader/diagnosis/span_log.h"

namespace weightlift {

namespace internal {
class StageTimes;
}  // namespace internal

// The stage that time is charged to. Of kStorage, the part in which the thread is not blocked goes
// to kCpu.
enum class Cost : uint8_t { kStorage, kSending, kCpu, kDeviceCopy, kNothing };

// Something that a thread does: its name in the trace, and the stage that its time is charged to.
struct Activity {
  std::string_view name;
  Cost cost;
};

inline constexpr Activity kReadActivity{"read", Cost::kStorage};
inline constexpr Activity kHostCopyActivity{"copy", Cost::kCpu};
inline constexpr Activity kDeviceCopyActivity{"copy", Cost::kDeviceCopy};
inline constexpr Activity kAwaitCopyActivity{"wait for device", Cost::kDeviceCopy};

// The stage at which a thread works. Each moment is shared among the roles by how much work each
// has on hand, so the one where blocks pile up gets most of it. A role's time is then divided as
// that of its threads is. kSetup has a moment to itself, since all others wait for it.
enum class ThreadRole : uint8_t { kSetup, kReading, kSending, kPutting };

// The track of the thread that takes a host through the steps of a load.
inline constexpr std::string_view kMainTrack = "main";

class Track;

// The stage times and the trace of one load on one host. Thread-safe. It is owned through shared
// pointers, since a read that hangs outlasts its load.
class Recorder : public std::enable_shared_from_this<Recorder> {
 public:
  // Turns the trace on, unless it is. Tracks that exist already are in it from then on.
  void KeepSpans(size_t max_spans);

  // Counts one queued item of work for `thread_role`, for as long as the result lives.
  std::shared_ptr<void> Backlog(ThreadRole thread_role);

  // Returns `work()`, which all else waits for, such as allocation. `kind` is a literal.
  template <typename Work>
  auto SetUp(std::string_view kind, uint64_t bytes, const Work& work);

  // For the trace only: something in a queue, from `begin` until now. `kind` is a literal.
  void Note(std::string_view queue, std::string_view kind, Instant begin, uint64_t bytes,
            std::optional<uint32_t> to_host = std::nullopt);

  // Both include what is under way. The first sets the seconds by stage.
  void Report(internal::StageTimes& stage_times) const;
  void Export(v1::Timeline& timeline) const;

 private:
  friend class Track;

  static constexpr size_t kThreadRoles = 4;
  using ByThreadRole = std::array<double, kThreadRoles>;
  using ByCost = std::array<double, static_cast<size_t>(Cost::kNothing) + 1>;

  void Count(ThreadRole thread_role, int change);
  ByThreadRole SharesUntil(Instant now) const;

  std::atomic<bool> tracing_ = false;
  mutable std::mutex mutex_;  // Locked before any track's mutex.
  std::optional<SpanLog> log_;
  std::vector<const Track*> tracks_;
  std::array<int, kThreadRoles> on_hand_{};
  Instant counted_;
  ByThreadRole shares_{};
  std::array<ByCost, kThreadRoles> of_ended_tracks_{};
};

// One thread's time, from construction to destruction. Between spans it goes to kCpu.
class Track {
 public:
  Track(std::shared_ptr<Recorder> recorder, ThreadRole thread_role, std::string name);
  ~Track();
  Track(const Track&) = delete;
  Track& operator=(const Track&) = delete;

  // Returns `work()`, timed as a span.
  template <typename Work>
  auto Do(const Activity& activity, uint64_t bytes, const Work& work);

  // As Recorder::Note, for a queue that is this thread's own.
  void Note(std::string_view kind, Instant begin, uint64_t bytes);

 private:
  friend class Recorder;
  friend class ScopedSpan;

  // Returns false, and does nothing, within another span.
  bool Begin(const Activity& activity, uint64_t bytes);
  void End();
  void AddTo(Recorder::ByCost& seconds, Instant now) const;

  const std::shared_ptr<Recorder> recorder_;
  const ThreadRole thread_role_;
  const std::string name_;
  const std::string queue_name_;
  SleepGauge gauge_;

  mutable std::mutex mutex_;  // Only the track's thread writes these.
  const Activity* activity_ = nullptr;
  uint64_t bytes_ = 0;
  Instant since_ = std::chrono::steady_clock::now();
  Recorder::ByCost seconds_{};
};

// A span of a track's time, from construction to destruction, in which its thread does `activity`.
// `activity` outlives the span. A span within another is ignored.
class ScopedSpan {
 public:
  ScopedSpan(Track& track, const Activity& activity, uint64_t bytes = 0)
      : track_(track.Begin(activity, bytes) ? &track : nullptr) {}
  ~ScopedSpan() {
    if (track_ != nullptr) track_->End();
  }
  ScopedSpan(const ScopedSpan&) = delete;
  ScopedSpan& operator=(const ScopedSpan&) = delete;

 private:
  Track* const track_;
};

template <typename Work>
auto Track::Do(const Activity& activity, uint64_t bytes, const Work& work) {
  const ScopedSpan scoped_span(*this, activity, bytes);
  return work();
}

template <typename Work>
auto Recorder::SetUp(std::string_view kind, uint64_t bytes, const Work& work) {
  const Activity activity{kind, Cost::kCpu};
  return Track(shared_from_this(), ThreadRole::kSetup, std::string(kMainTrack))
      .Do(activity, bytes, work);
}

}  // namespace weightlift
