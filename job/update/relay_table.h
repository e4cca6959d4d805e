#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/time/time.h"
#include "weightlift/internal/update.pb.h"

namespace weightlift {

// Chooses whom each subscriber's rank fetches from. It reads no clock, and is not thread-safe.
//
// Ranks that want the same chunks form a chain in the order in which they come, so that each link
// carries one copy. A rank cannot tell its own slowness from its relay's, so now and then one is
// put on trial: it fetches from the publisher for a moment. Whoever proves slow relays no more.
class RelayTable {
 public:
  using Progress = internal::UpdateRequest::Progress;

  // The address of a relay, or empty for the publisher.
  std::string SourceFor(const Progress& progress, absl::Time now);
  void ForgetBefore(uint64_t version);

 private:
  // What a rank has got each second of a window: on the wire, and of its slices.
  struct Rates {
    double wire = 0;
    double done = 0;
  };
  // One rank's fetch of one version.
  struct Member {
    bool complete() const { return progress.done_bytes() == progress.total_bytes(); }

    Progress progress;
    absl::Time heard;
    std::string source;
    bool relays = true;
    bool shuns_relays = false;
    int failures = 0;
    // As of the start of the window that is being measured.
    Progress earlier;
    absl::Time since;
    // On the wire: in the last window, and in the best.
    double rate = 0;
    double best_rate = 0;
    bool was_tried = false;
    bool has_lagged = false;
  };
  // A member's window away from its relay.
  struct Trial {
    std::string member;
    std::string relay;
    double rate_before = 0;
    // Its relay had more to give than it took, and was also twice as fast.
    bool was_behind = false;
    bool lagged = false;
  };
  // The members that want one version of one view.
  struct Chain {
    Member* Find(const std::string& address);
    double BestRate() const;

    std::list<Member> members;
    std::optional<Trial> trial;
    absl::Time next_trial = absl::InfinitePast();
    int trials = 0;
  };
  using Key = std::pair<uint64_t, uint64_t>;  // Version and view.

  Member& Join(const Progress& progress, absl::Time now);
  static std::string UpstreamOf(const Chain& chain, const Member& member, absl::Time now);
  static void Judge(Chain& chain, Member& member, absl::Time now);
  static void ConsiderTrial(Chain& chain, Member& member, const Rates& rates, absl::Time now);

  std::map<Key, Chain> chains_;
  std::map<std::string, Key> latest_;  // By member.
};

}  // namespace weightlift
