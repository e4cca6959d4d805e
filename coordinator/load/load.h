// The coordinator's side of one load.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/load/digests.h"
#include "coordinator/load/tracer.h"
#include "coordinator/membership/fleet.h"
#include "coordinator/membership/ranks.h"
#include "coordinator/timeouts.h"

namespace weightlift {

class TransferScheduler;
class SourceSelector;

// One load, as a state machine that does no I/O and reads no clock. load.cc has the calls that
// drive it, and load_advance.cc the steps that it takes by itself.
class Load {
 public:
  // The phases, in order. Any may also go straight to kReleasing. From kPreparing to kStaging a
  // rank may be missing; the worker that takes it over goes through the steps that it has missed.
  enum class Phase : uint8_t {
    kWaiting,     // Waits for Start.
    kScanning,    // One host reads the headers.
    kPlanned,     // Waits for Admit.
    kPreparing,   // Every host looks at its files.
    kPrepared,    // Waits for Choose.
    kChosen,      // Waits for Hash.
    kHashing,     // Hosts hash the files to be read that are not known to be the scanned ones.
    kVerified,    // Waits for Stage.
    kStaging,     // Every host allocates and fills its shards.
    kRecovering,  // Found on the workers after a restart. Waits for Commit or Release.
    kCommitting,  // There is no way back: some host may have made its shards visible.
    kResident,
    kReleasing,
    kEnded,
  };

  // The fleet and the timeouts outlive the load.
  Load(Fleet& fleet, const Timeouts& timeouts, internal::LoadRecord record, absl::Time now);
  // A load may be moved only while kWaiting.
  Load(Load&& other) noexcept;
  ~Load();

  Phase phase() const { return phase_; }
  absl::Time phase_since() const { return phase_since_; }
  const internal::LoadRecord& record() const { return record_; }
  const v1::LoadRequest& request() const { return record_.request(); }
  const Ranks& ranks() const { return ranks_; }
  // From kPlanned on, the plan; from kChosen on, with its strategy; from kCommitting on, with what
  // the hosts measured.
  const v1::Report& report() const { return report_; }
  // Null unless digests were asked for. Complete from kCommitting on.
  const std::shared_ptr<Digests>& digests() const { return digests_; }
  // Empty unless a trace was asked for. It has the hosts' timelines from kCommitting until
  // kReleasing.
  Timelines timelines() const { return tracer_ == nullptr ? Timelines() : tracer_->timelines(); }
  // Why it is releasing or has ended. OK if it was unloaded.
  const absl::Status& outcome() const { return outcome_; }
  // Whether the phase allows a rank to be missing, and to be given to another worker.
  bool can_replace_ranks() const {
    return phase_ >= Phase::kPreparing && phase_ <= Phase::kStaging;
  }
  // Whether an exchange is running, and so peer transfers to this load are of use.
  bool exchanging() const { return transfer_scheduler_ != nullptr; }
  // From kChosen on: whether the strategy takes more staging on some host than Admit was shown.
  bool staging_grew() const { return staging_grew_; }

  // For a dry run: plans for these hosts, not for the one that reads the headers.
  void Imagine(std::vector<HostShape> hosts) { imagined_ = std::move(hosts); }
  // Before Start: plans from the manifest that this host has read already.
  void StartFrom(std::shared_ptr<const internal::WorkerMessage::Scanned> scanned, uint32_t host) {
    given_scan_ = std::move(scanned);
    scanner_ = host;
  }

  // Starts the scan. The workers must be connected. The load takes the version after `history`.
  void Start(const std::vector<std::string>& workers, const internal::NameHistory& history,
             uint64_t order, absl::Time now);
  // Instead of Start, for a record that is recovered from a worker. May be called again, with a
  // record that lists other workers.
  void Adopt(internal::LoadRecord record, absl::Time now);
  void Admit(const std::vector<uint64_t>& replaces, absl::Time now);
  // Chooses the strategy, with these loads as possible source peers. It may stay kPrepared for a
  // while.
  void Choose(std::span<const internal::LoadRecord* const> committed, absl::Time now);
  void Hash(absl::Time now);
  void Stage(absl::Time now);
  void Commit(absl::Time now);
  // Frees the load on every host. The first outcome stands.
  void Release(absl::Status outcome, absl::Time now);

  // Gives a missing rank to a connected worker with the right devices, or notes why not.
  void ReplaceRank(uint32_t host, const std::string& worker, absl::Time now);
  void NoteRefusal(uint32_t host, std::string why) { ranks_[host].refusal = std::move(why); }

  // Takes an answer to Scan, Prepare, Hash, Stage or `trace`.
  void Receive(const std::string& worker, const internal::WorkerMessage& answer, absl::Time now);

  // Looks at the hosts' latest states, moves on if they allow, and repeats what they have missed.
  void Advance(absl::Time now);

  // Visits each host that the load is admitted to and that has yet to allocate.
  void ForEachReservation(absl::FunctionRef<void(const v1::HostReport&)> visit) const;

 private:
  // What the load needs next from a host.
  enum class Step : uint8_t { kNothing, kWait, kScan, kPrepare, kHash, kStage, kConclude };

  void Enter(Phase phase, absl::Time now);
  void Fail(uint32_t host, const absl::Status& error, absl::Time now);
  void TakeScanned(const internal::WorkerMessage::Scanned& scanned, absl::Time now);
  // Completes the record with what the scan has found.
  absl::Status NoteScan(const internal::WorkerMessage::Scanned& scanned);
  absl::Status PlanFrom(const internal::WorkerMessage::Scanned& scanned);
  // Writes the rank's worker and its devices into the report.
  absl::Status DescribeHost(uint32_t host);

  // Adds to the report what the hosts have measured, and the verdict on that.
  void AddMeasurements();
  std::vector<Tracer::Source> TraceSources() const;

  void WatchHosts(absl::Time now);
  absl::Status CheckHost(uint32_t host, absl::Time now);
  Step StepOf(uint32_t host, absl::Time now) const;
  // Whether the host has done what Commit or Release asks of it.
  bool HasConcluded(uint32_t host, absl::Time now) const;
  // Whether the host is at work on that step, and so needs no reminder.
  bool IsBusy(uint32_t host, Step step) const;
  void Remind(uint32_t host, Step step, absl::Time now);
  void FinishPhase(absl::Time now);

  Fleet& fleet_;
  const Timeouts& timeouts_;
  internal::LoadRecord record_;
  Phase phase_ = Phase::kWaiting;
  absl::Time phase_since_;
  absl::Time started_;
  absl::Time advanced_ = absl::InfiniteFuture();
  absl::Time next_choice_ = absl::InfinitePast();
  Ranks ranks_;
  std::vector<HostShape> imagined_;
  std::shared_ptr<const internal::WorkerMessage::Scanned> given_scan_;
  uint32_t scanner_ = 0;
  absl::Status first_not_found_;
  bool admitted_ = false;
  bool staging_grew_ = false;
  // Some worker's record may list other workers than ours.
  bool records_differ_ = false;
  // The command for all hosts: Scan, then Commit or Drop, which is kept for a host that was away.
  std::shared_ptr<const internal::Command> command_;
  // These four last until the commit.
  std::shared_ptr<const Manifest> manifest_;
  std::shared_ptr<internal::Command> prepare_;
  std::unique_ptr<SourceSelector> source_selector_;
  std::unique_ptr<TransferScheduler> transfer_scheduler_;
  v1::Report report_;
  std::shared_ptr<Digests> digests_;
  std::unique_ptr<Tracer> tracer_;
  absl::Status outcome_;
};

}  // namespace weightlift
