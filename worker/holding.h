#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/device/device.h"
#include "loader/pipeline/progress.h"
#include "loader/pipeline/weights.h"
#include "loader/storage/storage.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

// What a worker loads with. The storage and the devices outlive all who use this.
struct Host {
  std::string worker_id;
  Storage* storage = nullptr;
  // At least one, all of a kind.
  std::vector<Device*> devices;
  // If set, the path by which this host reaches the checkpoint, whatever the request calls it.
  std::string own_checkpoint;
  // Programs can attach only to shareable weights.
  Sharing sharing = Sharing::kPrivate;

  const std::string& CheckpointOf(const internal::LoadRecord& record) const {
    return own_checkpoint.empty() ? record.request().spec().checkpoint() : own_checkpoint;
  }
};

// The memory that a part takes.
struct Footprint {
  std::vector<uint64_t> device_bytes;
  uint64_t staging_bytes = 0;
  uint64_t storage_bytes = 0;
};

// One host's plan, files and weights for one load. Its steps come in the order given here.
class Holding {
 public:
  // Works out the host's part, and opens and checks its files. Takes no device memory.
  static absl::StatusOr<std::unique_ptr<Holding>> Prepare(const Host& host,
                                                          const internal::LoadRecord& record,
                                                          const internal::Command::Prepare& command,
                                                          Progress& progress);

  absl::StatusOr<Footprint> Allocate(const std::stop_token& stop);

  // Reads and puts, and closes the files. Returns the measured fields of the host's report.
  absl::StatusOr<v1::HostReport> Fill(const std::stop_token& stop,
                                      std::function<void(const absl::Status&)> on_error);

  const Weights& weights() const { return *weights_; }

  std::unique_ptr<Region> TakeRegion(uint32_t device) { return weights_->TakeRegion(device); }

  // The rest are thread-safe, once the regions are taken.

  const HostPlan& plan() const { return host_plan_; }

  // A serialized v1::AttachResponse with the device's place in the job and its shards. It is built
  // on first use.
  const std::string& Describe(uint32_t device) const;

  // Opens the files that `plan`, which is of one of this host's devices, reads. FAILED_PRECONDITION
  // unless they are the very ones first loaded.
  absl::StatusOr<std::vector<std::unique_ptr<File>>> Reopen(const HostPlan& plan) const;

 private:
  struct Origin {
    std::string path;
    std::string identity;
  };
  struct Description {
    std::once_flag once;
    std::string bytes;
  };

  Holding(const Host& host, std::unique_ptr<const Plan> plan, HostPlan host_plan,
          Progress& progress);

  const Host& host_;
  std::unique_ptr<const Plan> plan_;
  HostPlan host_plan_;
  Progress& progress_;
  Fallbacks fallbacks_;
  std::vector<std::unique_ptr<File>> files_;
  std::vector<Origin> origins_;  // Of `files_`.
  std::unique_ptr<Weights> weights_;
  mutable std::vector<Description> descriptions_;
  std::chrono::steady_clock::time_point started_;
};

}  // namespace weightlift
