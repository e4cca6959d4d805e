// The coordinator's side of an exchange.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/membership/fleet.h"
#include "coordinator/membership/ranks.h"
#include "coordinator/timeouts.h"
#include "coordinator/transfer/rate_watch.h"
#include "coordinator/transfer/repairs.h"
#include "coordinator/transfer/task_board.h"
#include "loader/plan/relays.h"

namespace weightlift {

// The scheduler of one exchange: it tells the senders who is present and what to send, until all is
// staged. It drops no peer transfer: Orphans drops those of a load that has no such scheduler.
class TransferScheduler {
 public:
  // The state that the scheduler works on. All of it outlives the scheduler.
  struct Context {
    Fleet& fleet;
    const Timeouts& timeouts;
    const Ranks& ranks;
    const FileProofs& proofs;
    const ExchangePlan& plan;
  };

  // How an exchange begins.
  struct Start {
    const internal::Command::Stage& stage;
    const ReadAssignments& read_assignments;
    std::vector<Origin> origins;
    // The weight bytes of all devices.
    uint64_t total_bytes = 0;
    // Set if the hosts may come to read for themselves.
    std::optional<RateWatch::Volumes> volumes;
  };

  TransferScheduler(Context context, const internal::LoadRecord& record, Start start,
                    absl::Time now);

  // An error ends the load, and names the host that caused it.
  absl::Status Advance(absl::Time now);

  // Whether no sender's counts will change any more.
  bool IsFinal() const;
  // Replaces the planned traffic with what was counted, and adds to the strategy what it has
  // measured. Returns the stage times of the report's hosts, and then of its source peers.
  std::vector<internal::StageTimes> AddCounts(v1::Report& report) const;
  // The workers that have sent any resident weights.
  std::vector<std::string> SourcePeers() const;

 private:
  // The scheduler's link to one sender: its latest state, and what it was last sent.
  struct SenderLink {
    std::string worker;
    uint64_t incarnation = 0;
    // As of this Advance. Null if the sender is absent, or has none yet.
    const internal::ExchangeState* state = nullptr;
    // The peer address of a host, while its peers are to send to it.
    std::string address;
    std::shared_ptr<const internal::Command> orders;
    uint64_t peers_version = 0;  // The last that it was sent.
    absl::Time next_orders = absl::InfinitePast();
    absl::Time next_peers = absl::InfinitePast();
    absl::Time next_send_resident = absl::InfinitePast();
    // These four are for a source peer.
    bool serves = false;
    uint64_t sent_bytes = 0;
    std::set<std::string> overflowed;
    internal::StageTimes stage_times;
    HostRepair repair;
  };

  // The state of all hosts together, as of one Advance.
  struct HostSummary {
    bool all_here = true;
    bool all_read = true;
    // These two count only the hosts that are present.
    bool all_listening = true;
    bool all_receiving = true;
    // All are present and receiving, and have reported on time.
    bool all_punctual = true;
    bool any_full = false;
    uint64_t done_bytes = 0;
    bool addresses_changed = false;
  };

  HostSummary WatchHosts(absl::Duration elapsed, absl::Time now);
  void WatchSourcePeers(absl::Duration elapsed, absl::Time now);
  void WatchRates(const HostSummary& summary, absl::Time now);
  void Conclude();
  absl::Status Repair(bool all_here, absl::Time now);
  void MakePeers();
  void Instruct(uint32_t sender, absl::Time now);
  absl::Status CheckStall(absl::Time now) const;

  bool started() const { return peers_version_ > 0; }

  Context context_;
  uint64_t load_;
  TaskBoard board_;
  std::vector<SenderLink> lines_;                            // By sender.
  std::vector<const internal::ExchangeState*> host_states_;  // As in `lines_`.
  const std::vector<Origin> origins_;
  const uint64_t total_bytes_;
  RelayWatch relay_watch_;
  std::optional<RateWatch> rate_watch_;
  bool all_read_ = false;
  std::shared_ptr<const internal::Command> send_resident_;
  uint64_t peers_version_ = 0;
  std::shared_ptr<const internal::Command> peers_;
  std::shared_ptr<const internal::Command> peers_for_peer_transfers_;
  absl::Time advanced_;
  absl::Time progressed_;
  absl::Time next_steal_;
  uint64_t steal_rounds_ = 0;
};

// The error for a host that shows no progress. It does not name the host.
absl::Status StalledError(absl::Duration stall, std::string_view doing);

}  // namespace weightlift
