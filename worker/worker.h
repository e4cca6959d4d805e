#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "weightlift/internal/control.pb.h"
#include "worker/holding.h"

namespace weightlift {

class Part;

// One host of a job: it obeys the coordinator and reports to it. It knows no transport; an adapter
// hands it commands and sends what it collects. Those two calls are for one thread, and neither
// waits for storage.
class Worker {
 public:
  struct Options {
    Host host;
    // For messages: "rank 2 on node7".
    std::string label;
    std::optional<uint32_t> host_index;
    // Called from any thread when Collect has something new.
    std::function<void()> wake;
  };

  explicit Worker(Options options);
  // Stops and frees every part, and so waits for the reads in flight.
  ~Worker();

  void Handle(std::shared_ptr<const internal::Command> command);

  // What is due for the coordinator. Call it when woken, after Handle, and every kPollInterval.
  std::vector<internal::WorkerMessage> Collect(absl::Time now);
  static constexpr absl::Duration kPollInterval = absl::Milliseconds(100);

 private:
  internal::WorkerState State();
  void AddPools(internal::WorkerState& state) const;

  const Options options_;
  const uint64_t incarnation_;
  uint64_t sequence_ = 0;
  absl::Time next_state_ = absl::InfinitePast();
  std::atomic<bool> changed_ = false;
  std::vector<internal::WorkerMessage> outbox_;
  std::map<uint64_t, std::shared_ptr<Part>> parts_;
};

}  // namespace weightlift
