// Where a load's tensors go.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <stop_token>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "loader/pipeline/weights.h"

namespace weightlift {

// The provider of the memory that one host's shards are written to. The pipeline and the exchange
// write only through Device, so the "memory" may be anything that a Device can address.
class Destination {
 public:
  // What a load task tells its destination. The plan and the devices outlive the weights.
  struct Request {
    const HostPlan& plan;
    std::span<Device* const> devices;
    // For memory that is allocated now.
    Sharing sharing;
    Fallbacks& fallbacks;
    Progress& progress;
    const std::stop_token& stop;
  };

  virtual ~Destination() = default;

  // Called on the load task's thread, once all hosts have prepared. The destination outlives the
  // result, whose regions the worker keeps resident. By default those are the planned buffers.
  virtual absl::StatusOr<Weights> Open(const Request& request);
};

// Memory that the caller already has, for a load whose record says CALLERS.
class CallerViews final : public Destination {
 public:
  // Gives a device its next view of one of the manifest's tensors, in the order of the record's
  // boxes. Without boxes there is one view, which takes the whole shard in row-major order.
  void Add(uint32_t tensor, uint32_t device, Address address) {
    addresses_[{tensor, device}].push_back(address);
  }

  // INVALID_ARGUMENT if a box that is not empty has nowhere to go.
  absl::StatusOr<Weights> Open(const Request& request) override;

 private:
  absl::flat_hash_map<std::pair<uint32_t, uint32_t>, absl::InlinedVector<Address, 1>> addresses_;
};

}  // namespace weightlift
