// One load into memory that its processes already have, with no service to start.
#pragma once

#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/device/device.h"

namespace weightlift {

// One process's role. Rank 0 also coordinates.
class FillJob {
 public:
  struct Options {
    uint32_t rank = 0;
    uint32_t ranks = 1;
    // At least one, all of a kind.
    std::vector<DeviceInfo> devices;
    // Where the other ranks reach this one. A job of one rank opens no port.
    std::string ip;
    // For messages.
    std::string label;
  };

  // From now on rank 0 listens.
  static absl::StatusOr<std::unique_ptr<FillJob>> Open(Options options);

  virtual ~FillJob() = default;

  // Of rank 0: its address and the job's secret.
  virtual std::string invitation() const = 0;

  // Called once, by all ranks at about the same time, with the same `invitation` and `boxes`.
  // `spec` and `boxes` are a v1::LoadSpec and an internal::Boxes as JSON. `addresses` has, for each
  // name in `boxes` in order, where each of this rank's devices takes its shard, row-major.
  //
  // Rank 0 returns the job's outcome, with the v1::Report as JSON. Any other returns "" when the
  // job is over, however it ended, or an error of its own. Nothing is written after the return.
  virtual absl::StatusOr<std::string> Run(std::string_view invitation, std::string_view spec,
                                          std::string_view boxes,
                                          const std::vector<Address>& addresses,
                                          const std::stop_token& stop) = 0;
};

}  // namespace weightlift
