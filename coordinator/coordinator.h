#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/load/orphans.h"
#include "coordinator/load/registry.h"
#include "coordinator/load/scheduler.h"
#include "coordinator/membership/fleet.h"
#include "loader/plan/name_history.h"
#include "weightlift/v1/coordinator.pb.h"

namespace weightlift {

// The control plane: a state machine that drives all loads, under mpirun and as a service alike. It
// does no I/O, reads no clock and keeps nothing that its workers could not tell a successor: an
// adapter feeds it messages and the time, and delivers its commands. Not thread-safe. Errors are
// those of coordinator.proto.
class Coordinator {
 public:
  // A handle for following a load. It may be kept at most as long as the coordinator.
  using Ticket = std::shared_ptr<const LoadEntry>;

  // `first_id` is far from that of any other coordinator that these workers have known.
  Coordinator(Timeouts timeouts, uint64_t first_id) : timeouts_(timeouts), next_id_(first_id) {}
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  absl::StatusOr<Ticket> Submit(const v1::LoadRequest& request, absl::Time now);
  // The load of a job, for a coordinator that has no other. `record` has the request, and what the
  // destination says of the plan. With `scanned`, which host `scanner` has read, there is no scan.
  absl::StatusOr<Ticket> SubmitJob(internal::LoadRecord record,
                                   std::shared_ptr<const internal::WorkerMessage::Scanned> scanned,
                                   uint32_t scanner, absl::Time now);
  absl::StatusOr<Ticket> SubmitPlan(const v1::PlanRequest& plan, absl::Time now);
  absl::StatusOr<Ticket> Cancel(const std::string& name, absl::Status cause, absl::Time now);
  absl::StatusOr<Ticket> Unload(const std::string& name, absl::Time now);
  // Ends a dry run that nobody waits for. A load goes on.
  void AbandonPlan(const Ticket& ticket, absl::Time now);
  // Refuses new loads from now on, and ends those that still wait for hosts.
  void Drain(absl::Time now);

  // `worker` is the id that the connection was opened with.
  void Receive(const std::string& worker, internal::WorkerMessage message, absl::Time now);
  void Disconnect(const std::string& worker, absl::Time now) { fleet_.Disconnect(worker, now); }

  // Moves every load on, and returns the commands to send. Call it after any of the above, and
  // several times a second.
  std::vector<Outgoing> Advance(absl::Time now);

  const Registry& registry() const { return registry_; }
  const Fleet& fleet() const { return fleet_; }
  PoolBytes Reserved() const { return scheduler_.Reserved(); }

 private:
  absl::Status CheckRoom() const;
  std::shared_ptr<LoadEntry> Add(internal::LoadRecord record, absl::Time now);
  std::shared_ptr<LoadEntry> AddRequest(const v1::LoadRequest& request, absl::Time now);
  void Adopt(const std::string& worker, internal::LoadRecord record, absl::Time now);
  void ForgetOldWorkers(absl::Time now);

  const Timeouts timeouts_;
  uint64_t next_id_;
  bool draining_ = false;
  Fleet fleet_;
  Registry registry_;
  NameHistories histories_;
  Scheduler scheduler_{registry_, fleet_, timeouts_, histories_};
  Orphans orphans_{registry_, fleet_, timeouts_};
  absl::Time advanced_ = absl::InfiniteFuture();
};

}  // namespace weightlift
