#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "weightlift/internal/one_shot.pb.h"

namespace weightlift {

// Which process is each host of a one-shot job. It reads no clock, and is not thread-safe.
//
// A second process with an index is either a restart or a mistake. It is a mistake if the first
// calls again, and a restart if the first hangs up or stays silent.
class Membership {
 public:
  // Several times the longest pause between the calls of a host that lives.
  static constexpr absl::Duration kSilence = absl::Seconds(5);
  // The option that tells one job from another.
  static constexpr const char* kJobId = "--job-id";

  enum class Standing : uint8_t {
    kContested,
    // It has the index. kChanged if this call has won it, or is the first that is informed.
    kChanged,
    kUnchanged,
  };

  Membership(uint32_t hosts, internal::HeartbeatRequest host_zero);

  // For the start of each call. The errors are those of one_shot.proto, and UNAVAILABLE for a host
  // of another job: either of the two may be a leftover, whose address is about to pass on.
  absl::StatusOr<Standing> Admit(const internal::HeartbeatRequest& caller, absl::Time now);

  // A call of this process was cut off.
  void HangUp(const internal::HeartbeatRequest& caller);

  // Whether the index has a host that has called lately.
  bool IsPresent(uint32_t index, absl::Time now) const;

  // Whether any host has yet to say that it knows the outcome. Those that seem gone count only
  // with `absent_too`. One that has never called does not.
  bool HasUninformed(bool absent_too, absl::Time now) const;

 private:
  struct Holder {
    uint64_t process = 0;
    std::string label;
    absl::Time called = absl::InfinitePast();
    bool informed = false;
    // For each other process that wants the index, how often the holder has called since.
    std::map<uint64_t, int> rivals;

    bool IsPresent(absl::Time now) const { return now - called < kSilence; }
  };

  absl::Status CheckOptions(const internal::HeartbeatRequest& caller) const;

  const internal::HeartbeatRequest host_zero_;
  std::vector<std::optional<Holder>> holders_;
};

}  // namespace weightlift
