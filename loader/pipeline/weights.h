#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <stop_token>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fallbacks.h"
#include "loader/device/device.h"
#include "loader/pipeline/progress.h"
#include "loader/pipeline/stream_window.h"
#include "loader/plan/block_stream.h"
#include "loader/plan/host_plan.h"
#include "loader/plan/placement.h"

namespace weightlift {

// The memory of one host's shards. Device numbers are local.
class Weights {
 public:
  // When shareable host memory takes its pages. Taken block by block, they arrive while storage is
  // being read, and are still in the CPU's cache when they are filled.
  enum class Pages : uint8_t { kAtOnce, kByBlock };

  // Takes the planned buffers on every device, or nothing. The plan and the devices, of which
  // there are as many as planned, outlive the result.
  static absl::StatusOr<Weights> Allocate(const HostPlan& plan, std::span<Device* const> devices,
                                          Sharing sharing, Fallbacks& fallbacks, Progress& progress,
                                          const std::stop_token& stop,
                                          Pages pages = Pages::kAtOnce);

  // For a plan into the caller's memory, where `addresses` has each shard. That outlives the result
  // too.
  static Weights Borrow(const HostPlan& plan, std::span<Device* const> devices,
                        Placement addresses) {
    return {plan, devices, std::move(addresses)};
  }

  // For a plan that reads tensor by tensor, into the memory that `window` is given. That outlives
  // the result too.
  static Weights Stream(const HostPlan& plan, std::span<Device* const> devices,
                        StreamWindow& window) {
    Weights weights(plan, devices,
                    Placement(devices.size(), plan.plan().sharding().targets.size()));
    weights.window_ = &window;
    return weights;
  }

  // Null unless this is a stream.
  StreamWindow* window() const { return window_; }

  // Whether pages are taken block by block. If so, a block's puts must come after MakeResident.
  bool lacks_pages() const { return lacks_pages_; }
  absl::Status MakeResident(const Block& block, Fallbacks& fallbacks, Progress& progress,
                            const std::stop_token& stop) const;

  // The same for one copy into a shard. It does nothing unless pages are lacking.
  absl::Status MakeResident(const Put& put, Fallbacks& fallbacks, Progress& progress) const;

  const HostPlan& plan() const { return *plan_; }
  const Placement& placement() const { return placement_; }
  std::span<Device* const> devices() const { return devices_; }

  // 0 for a device whose shards are all empty or in the caller's memory.
  Address RegionAddress(uint32_t device) const { return addresses_[device]; }

  Address ShardAddress(uint32_t target, uint32_t device, uint32_t view = 0) const {
    return RegionAddress(device) + placement_.Offset(target, device, view);
  }

  // Gives up a device's memory, whose addresses here hold for as long as the result is kept. Null
  // for a device whose shards are all empty.
  std::unique_ptr<Region> TakeRegion(uint32_t device) { return std::move(regions_[device]); }

 private:
  Weights(const HostPlan& plan, std::span<Device* const> devices, Placement placement)
      : plan_(&plan),
        placement_(std::move(placement)),
        devices_(devices.begin(), devices.end()),
        regions_(devices.size()),
        addresses_(devices.size()) {}

  // Makes `range` of a device's region resident, in steps between which it can be stopped.
  absl::Status TakePages(uint32_t device, Range range, Fallbacks& fallbacks, Progress& progress,
                         const std::stop_token& stop) const;
  absl::Status MakeAllResident(Fallbacks& fallbacks, Progress& progress,
                               const std::stop_token& stop) const;

  const HostPlan* plan_;
  Placement placement_;
  std::vector<Device*> devices_;
  bool lacks_pages_ = false;
  std::vector<std::unique_ptr<Region>> regions_;
  std::vector<Address> addresses_;  // Of the regions.
  StreamWindow* window_ = nullptr;
};

}  // namespace weightlift
