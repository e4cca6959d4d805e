// Chooses how a load's bytes reach its hosts. A dry run and a load both come through here.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/plan/exchange_plan.h"
#include "loader/plan/read_assignments.h"
#include "weightlift/v1/report.pb.h"

namespace weightlift {

// What the choice of a strategy depends on for one host: its view of the files, and the network.
struct HostSituation {
  // The host's name in messages.
  std::string label;
  // As in StorageView and WorkerState. A host with an empty `machine` shares its page cache with no
  // other.
  bool shared = false;
  double cached = 0;
  std::string machine;
  uint32_t missing_files = 0;
  // Whether other workers can send to it.
  bool reachable = true;
};

// The chosen strategy, "local" or "exchange", and why.
struct StrategyChoice {
  bool exchange = false;
  std::string reason;
  std::vector<std::string> warnings;
  // It would have been an exchange, if every host were reachable.
  bool awaits_peers = false;
  // It is an exchange only to save time, so the rates that it meets may yet decide otherwise.
  bool goes_by_rates = false;
  // By host: whether to read through the page cache, as in Command.Stage. Empty for an exchange.
  std::vector<bool> through_cache;
};

// `measured` is MeasurePlan's report, `asked` is LoadSpec.strategy, and `peer_bytes` is how much of
// the load resident weights can give. FAILED_PRECONDITION if only an exchange will do and a host
// cannot be reached.
absl::StatusOr<StrategyChoice> ChooseStrategy(const Plan& plan, const v1::Report& measured,
                                              std::string_view asked,
                                              std::span<const HostSituation> hosts,
                                              uint64_t peer_bytes);

// Both turn MeasurePlan's report into that of the choice. The second is for an exchange only.
void ReportStrategy(const StrategyChoice& choice, v1::Report& report);
void ReportReadAssignments(const ExchangePlan& plan, const ReadAssignments& read_assignments,
                           v1::Report& report);

// All of the above for a dry run, whose hosts are separate machines that see the files alike.
absl::Status ImagineStrategy(const Plan& plan, std::string_view asked, bool shared, double cached,
                             v1::Report& report);

}  // namespace weightlift
