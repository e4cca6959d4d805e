// One load into memory that its processes already have, with no service to start.
#pragma once

#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/device/device.h"
#include "python/engine/local_load.h"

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
    // For all connections between ranks, with throw-away certificates. The same on all ranks.
    bool tls = false;
    // For messages.
    std::string label;
  };

  struct Order {
    // Every rank's introduction, in order, with spaces between. The same on all, as is `boxes`.
    std::string introductions;
    // A v1::LoadSpec and an internal::Boxes, as JSON.
    std::string spec;
    std::string boxes;
    // For each name in `boxes`, where each of this rank's devices takes its shard, row-major.
    std::vector<Address> addresses;
    // Set on just one rank. The job loads these very files, and reads no header again.
    std::shared_ptr<const LocalCheckpoint> scanned;
  };

  // From now on rank 0 listens.
  static absl::StatusOr<std::unique_ptr<FillJob>> Open(Options options);

  virtual ~FillJob() = default;

  // What the other ranks must be told: rank 0's address, and with TLS each rank's pin, which is no
  // secret. Without TLS, rank 0 gives the job's token in its place.
  virtual std::string introduction() const = 0;

  // Called once, by all ranks at about the same time.
  //
  // Rank 0 returns the job's outcome, with the v1::Report as JSON. Any other returns "" when the
  // job is over, however it ended, or an error of its own. Nothing is written after the return.
  virtual absl::StatusOr<std::string> Run(const Order& order, const std::stop_token& stop) = 0;
};

}  // namespace weightlift
