// Where each host of a load gets its bytes from.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/membership/fleet.h"
#include "coordinator/membership/ranks.h"
#include "coordinator/transfer/file_proofs.h"
#include "coordinator/transfer/transfer_scheduler.h"
#include "loader/plan/read_assignments.h"

namespace weightlift {

// One load's choice of strategy, source peers and readers, with the evidence about each host's
// files. It lasts from the plan until the commit.
class SourceSelector {
 public:
  // `plan` is of `manifest`. The fleet and the ranks outlive this.
  SourceSelector(Fleet& fleet, const Ranks& ranks, std::shared_ptr<const Manifest> manifest,
                 Plan plan, uint32_t scanner, internal::StorageView scanner_view);
  SourceSelector(const SourceSelector&) = delete;
  SourceSelector& operator=(const SourceSelector&) = delete;

  FileProofs& proofs() { return proofs_; }

  // Takes a host's answer to Prepare, which may come after the choice.
  absl::Status SetView(uint32_t host, const internal::StorageView& view);

  // Chooses the strategy, the source peers among the `committed` loads, and the hashes to take, and
  // writes the choice into MeasurePlan's `report`. Returns false and changes nothing if it
  // `may_wait` and a peer address that is missing would change the choice.
  absl::StatusOr<bool> Choose(const internal::LoadRecord& record,
                              std::span<const internal::LoadRecord* const> committed, bool may_wait,
                              v1::Report& report);

  // The rest is for after the choice.

  // Whether a host whose hashes are settled can get all its shards, as far as can be told.
  absl::Status CheckHost(uint32_t host) const;
  const std::shared_ptr<const internal::Command>& StageCommand(uint32_t host) const;
  // Null unless it is an exchange.
  std::unique_ptr<TransferScheduler> NewTransferScheduler(const Timeouts& timeouts,
                                                          const internal::LoadRecord& record,
                                                          absl::Time now);

 private:
  // Returns the number of each sender's machine.
  std::vector<uint32_t> MapMachines(const internal::LoadRecord& record,
                                    internal::Command::Stage& stage) const;
  void PlanExchange(const std::optional<Resident>& resident);
  void RequireAllHashes(uint32_t host);

  Fleet& fleet_;
  const Ranks& ranks_;
  std::shared_ptr<const Manifest> manifest_;
  Plan plan_;
  internal::StorageView scanner_view_;
  FileProofs proofs_;

  std::shared_ptr<const internal::Command> stage_;  // Null before the choice.
  std::shared_ptr<const internal::Command> stage_through_cache_;
  std::vector<bool> through_cache_;
  std::unique_ptr<ExchangePlan> exchange_;
  ReadAssignments read_assignments_;
  // These three are as in TransferScheduler::Start.
  std::vector<Origin> origins_;
  uint64_t total_bytes_ = 0;
  std::optional<RateWatch::Volumes> volumes_;
};

}  // namespace weightlift
