#include "loader/plan/record.h"

#include <utility>
#include <vector>

#include "loader/base/status.h"
#include "loader/plan/spec.h"

namespace weightlift {

absl::StatusOr<Plan> PlanOfRecord(std::shared_ptr<const Manifest> manifest,
                                  const internal::LoadRecord& record) {
  std::vector<HostShape> shapes;
  for (const internal::LoadRecord::Host& host : record.hosts()) {
    shapes.push_back({host.cuda() ? DeviceKind::kCuda : DeviceKind::kCpu, host.devices()});
  }
  return MakePlan(std::move(manifest), record.request().spec(), std::move(shapes));
}

absl::StatusOr<std::optional<Resident>> ResidentOf(std::shared_ptr<const Manifest> manifest,
                                                   const internal::Lending& lending) {
  if (!lending.has_record()) return std::nullopt;
  if (lending.lends_size() != lending.record().hosts_size()) {
    return absl::InvalidArgumentError("the lenders do not match the resident load's hosts");
  }
  WL_ASSIGN_OR_RETURN(const Plan plan, PlanOfRecord(std::move(manifest), lending.record()));
  return Resident{.sharding = plan.sharding(),
                  .hosts = plan.hosts(),
                  .lends = {lending.lends().begin(), lending.lends().end()}};
}

}  // namespace weightlift
