// Directs one exchange: tells its senders who is present and what to send, until all is staged.
#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/membership/fleet.h"
#include "coordinator/membership/ranks.h"
#include "coordinator/timeouts.h"
#include "coordinator/transfer/repairs.h"
#include "coordinator/transfer/task_board.h"

namespace weightlift {

// Loans are not dropped here: the Coordinator drops any for a load that has no director.
class TransferScheduler {
 public:
  // All outlive the director.
  struct Context {
    Fleet& fleet;
    const Timeouts& timeouts;
    const Ranks& ranks;
    const FileProofs& proofs;
    const ExchangePlan& plan;
  };

  TransferScheduler(Context context, const internal::LoadRecord& record,
                    const internal::ResidentSourceSpec& resident_source,
                    const ReadAssignments& read_assignments, absl::Time now);

  // An error ends the load, and names the host that caused it.
  absl::Status Advance(absl::Time now);

  // Whether no sender's counts will change any more.
  bool IsFinal() const;
  // Replaces the planned traffic with what was counted. Returns the efforts of the report's hosts,
  // and then of its lenders.
  std::vector<internal::StageTimes> AddCounts(v1::Report& report) const;
  // The workers that have lent anything.
  std::vector<std::string> SourcePeers() const;

 private:
  // The line to one sender.
  struct Line {
    std::string worker;
    uint64_t incarnation = 0;
    // As of this Advance. Null if it is absent, or has none yet.
    const internal::ExchangeState* state = nullptr;
    // Of a host, while its peers are to send to it.
    std::string address;
    std::shared_ptr<const internal::Command> orders;
    uint64_t peers_version = 0;  // The last that it was sent.
    absl::Time next_orders = absl::InfinitePast();
    absl::Time next_peers = absl::InfinitePast();
    absl::Time next_send_resident = absl::InfinitePast();
    // Of a lender.
    bool serves = false;
    uint64_t sent_bytes = 0;
    std::set<std::string> overflowed;
    internal::StageTimes stage_times;
    HostRepair repair;
  };

  // What a look at all hosts has shown.
  struct HostSummary {
    bool all_here = true;
    bool all_read = true;
    // Of the hosts that are present.
    bool all_listening = true;
    bool all_receiving = true;
    bool addresses_changed = false;
  };

  HostSummary WatchHosts(absl::Duration elapsed, absl::Time now);
  void WatchSourcePeers(absl::Duration elapsed, absl::Time now);
  absl::Status Repair(bool all_here, absl::Time now);
  void MakePeers();
  void Instruct(uint32_t sender, absl::Time now);
  absl::Status CheckStall(absl::Time now) const;

  bool started() const { return peers_version_ > 0; }

  Context context_;
  uint64_t load_;
  TaskBoard board_;
  std::vector<Line> lines_;  // By sender.
  std::shared_ptr<const internal::Command> send_resident_;
  uint64_t peers_version_ = 0;
  std::shared_ptr<const internal::Command> peers_;
  std::shared_ptr<const internal::Command> peers_for_peer_transfers_;
  absl::Time advanced_;
  absl::Time progressed_;
  absl::Time next_steal_;
  uint64_t steal_rounds_ = 0;
};

// For a host that shows no progress. It does not name the host.
absl::Status StalledError(absl::Duration stall, std::string_view doing);

}  // namespace weightlift
