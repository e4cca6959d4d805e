// The life of one load, as a state machine. It does no I/O and reads no clock.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/digests.h"
#include "coordinator/fleet.h"

namespace weightlift {

struct Timeouts {
  // A host that shows no progress for this long ends the load.
  absl::Duration stall = absl::Seconds(120);
  // So does one whose connection stays down for this long.
  absl::Duration reconnect = absl::Seconds(5);
  // How long the outcome of a load that is ending waits for its hosts to free their parts.
  absl::Duration release = absl::Seconds(5);
  // How long a refusal waits for a change that a worker may be about to report.
  absl::Duration news = absl::Milliseconds(200);
  // Between repeats of a command.
  absl::Duration retry = absl::Seconds(2);
};

class Load {
 public:
  // In order. Any phase may also go straight to kReleasing.
  enum class Phase : uint8_t {
    kWaiting,     // For Start.
    kScanning,    // The first host reads the headers.
    kPlanned,     // For Admit.
    kPreparing,   // Every host checks its files.
    kPrepared,    // For Stage.
    kStaging,     // Every host allocates, reads and puts.
    kRecovering,  // Found on the workers after a restart. For Commit or Release.
    kCommitting,  // There is no way back: some host may have made its part visible.
    kResident,
    kReleasing,
    kEnded,
  };

  // The fleet and the timeouts outlive the load.
  Load(Fleet& fleet, const Timeouts& timeouts, internal::LoadRecord record, absl::Time now);

  Phase phase() const { return phase_; }
  absl::Time phase_since() const { return phase_since_; }
  const internal::LoadRecord& record() const { return record_; }
  const v1::LoadRequest& request() const { return record_.request(); }
  // From kPlanned on, the plan. From kCommitting on, with what the hosts measured.
  const v1::Report& report() const { return report_; }
  // Null unless they were asked for. Complete from kCommitting on.
  const std::shared_ptr<Digests>& digests() const { return digests_; }
  // Why it is releasing or has ended. OK if it was unloaded.
  const absl::Status& outcome() const { return outcome_; }

  // For a dry run: plans for these hosts, not for the one that reads the headers.
  void Imagine(std::vector<HostShape> hosts) { imagined_ = std::move(hosts); }

  // The workers are connected.
  void Start(std::vector<std::string> workers, uint64_t version, uint64_t order, absl::Time now);
  // Instead of Start, for a record that comes from a worker.
  void Adopt(absl::Time now);
  void Admit(const std::vector<uint64_t>& replaces, absl::Time now);
  void Stage(absl::Time now);
  void Commit(absl::Time now);
  // Frees it on every host. The first outcome stands.
  void Release(absl::Status outcome, absl::Time now);

  void Receive(const std::string& worker, const internal::WorkerMessage::Scanned& scanned,
               absl::Time now);
  void Receive(const std::string& worker, const internal::WorkerMessage::Staged& staged,
               absl::Time now);

  // Looks at the hosts' latest states, moves on if they allow, and repeats what they have missed.
  void Advance(absl::Time now);

  // Visits each host that the load is admitted to and that has yet to allocate.
  void ForEachReservation(absl::FunctionRef<void(const v1::HostReport&)> visit) const;

 private:
  struct Seat {
    uint64_t incarnation = 0;
    absl::Time commanded = absl::InfinitePast();
    // The last sign of progress.
    internal::Part::Phase phase = internal::Part::PHASE_UNSPECIFIED;
    uint64_t steps = 0;
    absl::Time progressed;
    bool staged = false;
  };

  void Enter(Phase phase, std::shared_ptr<const internal::Command> command, absl::Time now);
  absl::Status PlanFrom(const internal::WorkerMessage::Scanned& scanned);
  absl::Status CheckHost(size_t host, absl::Time now);
  // Whether the host has done what the current phase asks of it.
  bool IsDone(size_t host, absl::Time now) const;
  // Whether it is at work on that, and so needs no reminder.
  bool IsBusy(size_t host) const;
  internal::Part::Phase PhaseOf(size_t host) const;
  void FinishPhase(absl::Time now);

  Fleet& fleet_;
  const Timeouts& timeouts_;
  internal::LoadRecord record_;
  Phase phase_ = Phase::kWaiting;
  absl::Time phase_since_;
  absl::Time started_;
  absl::Time advanced_ = absl::InfiniteFuture();
  std::vector<Seat> seats_;
  std::vector<HostShape> imagined_;
  bool admitted_ = false;
  std::shared_ptr<const internal::Command> command_;  // The one of this phase, if it has one.
  std::unique_ptr<internal::Command> prepare_;        // While kPlanned.
  v1::Report report_;
  std::shared_ptr<Digests> digests_;
  absl::Status outcome_;
};

}  // namespace weightlift
