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

struct HostSituation {
  // For messages.
  std::string label;
  // As in StorageView. An empty `machine` is one of its own.
  bool shared = false;
  double cached = 0;
  std::string machine;
  uint32_t missing_files = 0;
  // Whether other workers can send to it.
  bool reachable = true;
};

struct StrategyChoice {
  bool exchange = false;
  std::string reason;
  std::vector<std::string> warnings;
  // It would have been an exchange, if every host were reachable.
  bool hampered = false;
  // By host, unless it is an exchange: as in Command.Stage.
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
