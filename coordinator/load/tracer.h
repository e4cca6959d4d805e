// The trace of one load: the coordinator's phases, and a timeline from each sender.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/membership/fleet.h"
#include "coordinator/timeouts.h"

namespace weightlift {

using Timelines = std::vector<std::shared_ptr<const v1::Timeline>>;

// The collector of one load's timelines, which it shifts onto the coordinator's clock.
class Tracer {
 public:
  // A worker to ask for a timeline: a host of the load, or a source peer.
  struct Source {
    std::string worker;
    bool source_peer = false;
  };

  // The fleet and the timeouts outlive it. All times in the trace count from `now`.
  Tracer(Fleet& fleet, const Timeouts& timeouts, uint64_t load, absl::Time now);

  void AddPhase(std::string_view name, absl::Time begin, absl::Time end);

  // Estimates each worker's clock offset. Every state carries a reading of that clock, and the one
  // that came quickest gives the best guess, which is late by no more than its time in transit.
  void WatchClocks();

  // Asks the sources that have not answered. Returns whether there is none left that is worth a
  // wait. The hosts come first, in order.
  bool Gather(std::span<const Source> sources, absl::Time now);
  void Receive(const std::string& worker, const internal::WorkerMessage::Traced& traced,
               absl::Time now);
  // Ends the gathering. Returns a warning if a timeline is missing, or else "".
  std::string Close(std::span<const Source> sources);

  // Frees all but the coordinator's timeline.
  void Discard();

  // The coordinator's timeline so far and, once closed, the others.
  Timelines timelines() const;

 private:
  // A worker's incarnation, and whether it is asked as a source peer.
  using Key = std::pair<uint64_t, bool>;
  // A request for one timeline, and its answer once that has come.
  struct Question {
    absl::Time first_asked;
    absl::Time again = absl::InfinitePast();
    std::shared_ptr<v1::Timeline> answer;
  };

  Fleet& fleet_;
  const Timeouts& timeouts_;
  const uint64_t load_;
  const absl::Time origin_;
  v1::Timeline phases_;
  // By incarnation: what to add to its clock.
  std::map<uint64_t, absl::Duration> offsets_;
  std::map<Key, Question> questions_;
  absl::Time last_answer_ = absl::InfinitePast();
  Timelines gathered_;
};

}  // namespace weightlift
