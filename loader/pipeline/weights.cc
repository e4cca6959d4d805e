#include "loader/pipeline/weights.h"

#include "absl/log/check.h"
#include "loader/base/parallel.h"
#include "loader/base/status.h"

namespace weightlift {

absl::StatusOr<Weights> Weights::Allocate(const HostPlan& plan, std::span<Device* const> devices,
                                          Sharing sharing, Fallbacks& fallbacks, Progress& progress,
                                          const std::stop_token& stop) {
  CHECK_EQ(devices.size(), plan.devices().size());
  Weights weights(plan, devices, Placement(plan));
  // A GPU takes a good part of a second to set up, and several can do so at once.
  const int threads = plan.kind() == DeviceKind::kCuda ? static_cast<int>(devices.size()) : 1;
  WL_RETURN_IF_ERROR(ParallelFor(devices.size(), threads, [&](size_t i) -> absl::Status {
    const std::vector<uint64_t>& buffers = plan.devices()[i].buffers;
    if (buffers.empty()) return absl::OkStatus();
    WL_ASSIGN_OR_RETURN(weights.regions_[i], devices[i]->Allocate(buffers, sharing, fallbacks));
    return weights.regions_[i]->MakeResident(fallbacks, [&] {
      ++progress.steps;
      return stop.stop_requested() ? absl::CancelledError("the load was cancelled")
                                   : absl::OkStatus();
    });
  }));
  return weights;
}

}  // namespace weightlift
