#pragma once

#include <memory>
#include <optional>

#include "base/waker.h"
#include "cli/flags.h"
#include "cli/progress_display.h"
#include "cli/rendezvous.h"
#include "cli/trace_file.h"
#include "coordinator/coordinator.h"
#include "transport/mpi/group.h"
#include "transport/mpi/mpi_transport.h"
#include "worker/worker.h"

namespace weightlift {

// One load by the ranks of a group. Every rank has a worker; rank 0 also has the coordinator, and
// alone prints. This only carries their messages.
class GroupJob {
 public:
  // All outlive the job. The worker's id is its rank, and it wakes `waker`. A process that is alone
  // has no `pump`.
  GroupJob(Group& group, MpiPump* pump, Worker& worker, const Waker& waker, const Flags& flags)
      : group_(group), pump_(pump), worker_(worker), waker_(waker), flags_(flags) {}

  // Returns the exit status, which is the same on all ranks.
  int Run(const Assignment& own);

 private:
  enum Tag : uint8_t { kCommand, kWorkerMessage, kInterrupted, kAlive, kConcluding, kVerdict };

  // All ranks call it, and get rank 0's exit status: 0 if it has opened the file.
  int OpenTrace();
  void Submit(const Assignment& own);
  // To any rank, this one too.
  void Send(int to, Tag tag, std::shared_ptr<const std::string> bytes);
  void Broadcast(Tag tag, const std::shared_ptr<const std::string>& bytes);
  void WatchCoordinator(absl::Duration turn, const std::string& label);
  void Deliver(int from, int tag, const std::string& bytes);
  void Coordinate();
  void Conclude();
  void Report() const;

  Group& group_;
  MpiPump* const pump_;
  Worker& worker_;
  const Waker& waker_;
  const Flags& flags_;
  bool active_ = false;  // Whether any message has moved in this turn.
  std::optional<int> exit_status_;
  // How long rank 0 has not been heard from. Absent once it may be busy printing.
  std::optional<absl::Duration> silence_ = absl::ZeroDuration();

  // On rank 0.
  std::unique_ptr<Coordinator> coordinator_;
  Coordinator::Ticket ticket_;
  TraceFile trace_;
  int signal_ = 0;
  absl::Time next_sign_of_life_ = absl::InfinitePast();
  ProgressDisplay display_;
};

}  // namespace weightlift
