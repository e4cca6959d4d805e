#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/fleet.h"
#include "coordinator/load.h"

namespace weightlift {

// Takes loads through their lives. It does no I/O and reads no clock: an adapter feeds it messages
// and the time, and delivers its commands. Not thread-safe.
class Coordinator {
 public:
  explicit Coordinator(Timeouts timeouts) : timeouts_(timeouts) {}
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  // Returns the load's id.
  absl::StatusOr<uint64_t> Submit(const v1::LoadRequest& request, absl::Time now);
  void Abort(uint64_t load, absl::Status cause, absl::Time now);

  void Receive(const std::string& worker, internal::WorkerMessage message, absl::Time now);

  // Moves every load on, and returns the commands to send. Call it after any of the above, and
  // several times a second.
  std::vector<Outgoing> Advance(absl::Time now);

  const Load* Find(uint64_t load) const;
  const Fleet& fleet() const { return fleet_; }

 private:
  void Step(Load& load, absl::Time now);

  const Timeouts timeouts_;
  Fleet fleet_;
  std::map<uint64_t, Load> loads_;
};

}  // namespace weightlift
