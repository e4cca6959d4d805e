// One host's part of a plan, measured. A dry run stops here; a load goes on to Placement and
// BlockStream, which cannot fail and stay within these figures.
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

struct DeviceNeeds {
  // Mapped side by side. None if all its shards are empty.
  std::vector<uint64_t> buffers;
  // Of the buffers.
  uint64_t bytes = 0;
  // Of the shards.
  uint64_t weight_bytes = 0;
  // The most that casts take of a GPU beside the buffers, until the load ends.
  uint64_t scratch_bytes = 0;
};

// Equal slots, each for one block in flight.
struct Staging {
  uint64_t block_bytes = 0;
  uint32_t slots = 0;
  // The most threads that copy to the devices, however many cores the host has.
  uint32_t lanes = 0;

  uint64_t bytes() const { return block_bytes * slots; }
};

class HostPlan {
 public:
  // `plan` outlives the result. INVALID_ARGUMENT, naming the tensor, for a cut inside a byte.
  static absl::StatusOr<HostPlan> Create(const Plan& plan, uint32_t host);

  // The part of one of this host's devices, as if it were a host of its own with this staging
  // budget, of at least a page. Its buffers and placement are the same as here.
  HostPlan OfDevice(uint32_t device, uint64_t staging_bytes) const;

  const Plan& plan() const { return *plan_; }
  DeviceKind kind() const { return plan_->hosts()[host_].kind; }
  uint32_t first_device() const { return first_device_; }

  const std::vector<DeviceNeeds>& devices() const { return devices_; }
  const Staging& staging() const { return staging_; }
  uint64_t storage_bytes() const { return storage_bytes_; }
  // Those that it reads from, in rising order. This takes a walk over all sources.
  std::vector<uint32_t> files() const;

  // `device` is local, here and in puts.
  uint64_t ShardBytes(uint32_t target, uint32_t device) const {
    return shard_bytes_[plan_->sharding().targets[target].spec * devices_.size() + device];
  }

  // Offsets count from the start of the piece and from the start of the shard.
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
  std::vector<uint64_t> shard_bytes_;   // By cut, then device.
  std::vector<std::vector<Put>> puts_;  // By form.
  std::vector<DeviceNeeds> devices_;
  Staging staging_;
  uint64_t storage_bytes_ = 0;
};

}  // namespace weightlift
