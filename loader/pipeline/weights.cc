#include "loader/pipeline/weights.h"

#include <algorithm>

#include "absl/log/check.h"
#include "base/parallel.h"
#include "base/status.h"

namespace weightlift {
namespace {

constexpr uint64_t kResidentStepBytes = 64 * kMiB;
constexpr int kMaxResidentThreads = 16;

// From the first byte that it writes to the last.
Range DestinationHull(const StridedCopy& copy) {
  uint64_t bytes = copy.cast.ResultBytes(copy.run_bytes);
  for (const Stride& stride : copy.strides) bytes += (stride.count - 1) * stride.to;
  return {copy.to, copy.to + bytes};
}

}  // namespace

absl::StatusOr<Weights> Weights::Allocate(const HostPlan& plan, std::span<Device* const> devices,
                                          Sharing sharing, Fallbacks& fallbacks, Progress& progress,
                                          const std::stop_token& stop, Pages pages) {
  CHECK_EQ(devices.size(), plan.devices().size());
  Weights weights(plan, devices, Placement(plan));
  // A GPU takes a good part of a second to set up, and several can do so at once.
  const int threads = plan.kind() == DeviceKind::kCuda ? static_cast<int>(devices.size()) : 1;
  WL_RETURN_IF_ERROR(ParallelFor(devices.size(), threads, [&](size_t i) -> absl::Status {
    const std::vector<uint64_t>& buffers = plan.devices()[i].buffers;
    if (buffers.empty()) return absl::OkStatus();
    WL_ASSIGN_OR_RETURN(weights.regions_[i], devices[i]->Allocate(buffers, sharing, fallbacks));
    weights.addresses_[i] = weights.regions_[i]->address();
    return absl::OkStatus();
  }));
  if (sharing == Sharing::kShareable && plan.kind() == DeviceKind::kCpu) {
    weights.lacks_pages_ = pages == Pages::kByBlock;
    if (!weights.lacks_pages_) {
      WL_RETURN_IF_ERROR(weights.MakeAllResident(fallbacks, progress, stop));
    }
  }
  return weights;
}

absl::Status Weights::TakePages(uint32_t device, Range range, Fallbacks& fallbacks,
                                Progress& progress, const std::stop_token& stop) const {
  for (uint64_t at = range.begin; at < range.end; at += kResidentStepBytes) {
    if (stop.stop_requested()) return absl::CancelledError("the load was cancelled");
    ++progress.steps;
    WL_RETURN_IF_ERROR(regions_[device]->MakeResident(
        at, std::min(kResidentStepBytes, range.end - at), fallbacks));
  }
  return absl::OkStatus();
}

absl::Status Weights::MakeResident(const Block& block, Fallbacks& fallbacks, Progress& progress,
                                   const std::stop_token& stop) const {
  for (const Put& put : block.puts) {
    WL_RETURN_IF_ERROR(TakePages(put.device, DestinationHull(put.copy), fallbacks, progress, stop));
  }
  return absl::OkStatus();
}

absl::Status Weights::MakeResident(const Put& put, Fallbacks& fallbacks, Progress& progress) const {
  if (!lacks_pages_) return absl::OkStatus();
  const Range hull = DestinationHull(put.copy);
  const uint64_t shard = placement_.Offset(put.target, put.device, put.view);
  return TakePages(put.device, {shard + hull.begin, shard + hull.end}, fallbacks, progress, {});
}

absl::Status Weights::MakeAllResident(Fallbacks& fallbacks, Progress& progress,
                                      const std::stop_token& stop) const {
  for (uint32_t device = 0; device < regions_.size(); ++device) {
    const uint64_t bytes = plan_->devices()[device].bytes;
    const auto step = [&](size_t i) {
      const Range range{i * kResidentStepBytes, std::min((i + 1) * kResidentStepBytes, bytes)};
      return TakePages(device, range, fallbacks, progress, stop);
    };
    WL_RETURN_IF_ERROR(ParallelFor(CeilDiv(bytes, kResidentStepBytes),
                                   std::min(UsableCores(), kMaxResidentThreads), step));
  }
  return absl::OkStatus();
}

}  // namespace weightlift
