// Measures what a plan needs of one host: device memory, staging and bytes to read.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/plan/plan.h"
#include "loader/plan/wanted_ranges.h"

namespace weightlift {

// A run in host memory of at least this size keeps its file offset modulo the page size.
inline constexpr uint64_t kLargeRun = kMiB;

// The memory that a load needs on one device.
struct DeviceNeeds {
  // The sizes of the buffers, which are mapped side by side. None if all the shards are empty.
  std::vector<uint64_t> buffers;
  // The sum of `buffers`.
  uint64_t bytes = 0;
  // The sum of the shards' sizes, without padding.
  uint64_t weight_bytes = 0;
  // The most GPU memory that casts take beside the buffers, until the load ends.
  uint64_t scratch_bytes = 0;
};

// The size of a host's staging memory: equal slots, each for one block in flight.
struct Staging {
  uint64_t block_bytes = 0;
  uint32_t slots = 0;
  // The most threads that copy to the devices, however many cores the host has.
  uint32_t lanes = 0;

  uint64_t bytes() const { return block_bytes * slots; }
};

// One host's part of a Plan, measured. A dry run stops here; a load goes on to Placement and
// BlockStream, which cannot fail and stay within these figures.
class HostPlan {
 public:
  // `plan` outlives the result. INVALID_ARGUMENT, naming the tensor, for a split inside a byte.
  static absl::StatusOr<HostPlan> Create(const Plan& plan, uint32_t host);

  // The plan for one of this host's devices, as if it were a host of its own with this staging
  // budget, of at least a page. Its buffers and placement are the same as here.
  HostPlan OfDevice(uint32_t device, uint64_t staging_bytes) const;

  const Plan& plan() const { return *plan_; }
  DeviceKind kind() const { return plan_->hosts()[host_].kind; }
  uint32_t first_device() const { return first_device_; }

  const std::vector<DeviceNeeds>& devices() const { return devices_; }
  const Staging& staging() const { return staging_; }
  uint64_t storage_bytes() const { return storage_bytes_; }
  // The files that this host reads, in rising order. This takes a walk over all sources.
  std::vector<uint32_t> files() const;

  // `device` is an index within this host, here and in puts.
  uint64_t ShardBytes(uint32_t target, uint32_t device) const {
    return shard_bytes_[plan_->sharding().targets[target].spec * devices_.size() + device];
  }

  // The copies out of `source`. Offsets count from the start of the piece and of the shard.
  std::span<const Put> PutsOf(const Plan::Source& source) const { return puts_[source.form]; }

 private:
  HostPlan(const Plan& plan, uint32_t host, uint32_t first_device, uint32_t devices)
      : plan_(&plan), host_(host), first_device_(first_device), devices_(devices) {}

  absl::Status Measure(uint64_t staging_bytes);
  absl::Status PlanForms(uint32_t spec, uint32_t device);
  absl::Status MeasureDevices();
  void MeasureScratch();

  const Plan* plan_;
  uint32_t host_;
  uint32_t first_device_;
  std::vector<uint64_t> shard_bytes_;   // By shard spec, then device.
  std::vector<std::vector<Put>> puts_;  // By form.
  std::vector<DeviceNeeds> devices_;
  Staging staging_;
  uint64_t storage_bytes_ = 0;
};

}  // namespace weightlift
