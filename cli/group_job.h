#pragma once

#include <memory>
#include <optional>

#include "cli/flags.h"
#include "cli/progress_display.h"
#include "coordinator/coordinator.h"
#include "coordinator/group.h"
#include "loader/base/waker.h"
#include "worker/worker.h"

namespace weightlift {

// One load by the ranks of a group. Every rank has a worker; rank 0 also has the coordinator, and
// alone prints. This only carries their messages.
class GroupJob {
 public:
  // All outlive the job. The worker's id is its rank, and it wakes `waker`.
  GroupJob(Group& group, Worker& worker, const Waker& waker, const Flags& flags)
      : group_(group), worker_(worker), waker_(waker), flags_(flags) {}

  // Returns the exit status, which is the same on all ranks.
  int Run(const v1::LoadSpec& spec, const std::string& label);

 private:
  enum Tag : uint8_t { kCommand, kWorkerMessage, kInterrupted, kVerdict };

  void Submit(const v1::LoadSpec& spec);
  // To any rank, this one too.
  void Send(int to, Tag tag, std::shared_ptr<const std::string> bytes);
  void Deliver(int from, int tag, const std::string& bytes);
  void Coordinate();
  void Conclude(const Load& load);

  Group& group_;
  Worker& worker_;
  const Waker& waker_;
  const Flags& flags_;
  bool active_ = false;  // Whether any message has moved in this turn.
  std::optional<int> exit_status_;

  // On rank 0.
  std::unique_ptr<Coordinator> coordinator_;
  uint64_t load_ = 0;
  int signal_ = 0;
  ProgressDisplay display_;
};

}  // namespace weightlift
