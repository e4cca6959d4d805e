#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/device/device.h"
#include "loader/pipeline/file_checks.h"
#include "loader/pipeline/progress.h"
#include "loader/pipeline/weights.h"
#include "loader/storage/storage.h"
#include "weightlift/internal/control.pb.h"
#include "worker/load/destination.h"
#include "worker/load/host_files.h"
#include "worker/load/source.h"

namespace weightlift {

class Exchange;
class Transport;

// The resources that a worker has for all of its loads. The devices and the transport outlive all
// who use this.
struct Host {
  std::string worker_id;
  // At least one, all of a kind.
  std::vector<Device*> devices;
  // Programs can attach only to shareable weights.
  Sharing sharing = Sharing::kPrivate;
  // Without a transport, the host takes part in no exchange.
  Transport* transport = nullptr;
};

// The two ends of one load on one host.
struct LoadIo {
  Source source;
  std::shared_ptr<Destination> destination = std::make_shared<Destination>();
};

// The memory that a load task takes.
struct Footprint {
  std::vector<uint64_t> device_bytes;
  // By device. Like staging, it is taken when first used, and freed when the load ends.
  std::vector<uint64_t> scratch_bytes;
  uint64_t staging_bytes = 0;
  // What Progress::bytes counts up to.
  uint64_t total_bytes = 0;
  // Whether the devices' memory is taken only as it is filled.
  bool lazy = false;
};

// One host's plan, files and weights for one load. Its steps come in the order given here.
class HostShards {
 public:
  // Plans the host's shards, and opens and checks its files. Takes no device memory.
  static absl::StatusOr<std::unique_ptr<HostShards>> Prepare(
      const Host& host, LoadIo io, const internal::LoadRecord& record,
      const std::shared_ptr<const Manifest>& manifest, Progress& progress);

  // Valid until the weights are filled.
  HostFiles& files() { return *files_; }

  // Only if the load has an exchange. The result must be destroyed before this object.
  absl::StatusOr<std::unique_ptr<Exchange>> JoinExchange(const internal::Command::Stage& stage,
                                                         std::function<void()> changed);

  absl::StatusOr<Footprint> Allocate(const std::stop_token& stop);

  // Either of these fills the weights and lets go of the files. They return the measured fields of
  // the host's report.
  absl::StatusOr<v1::HostReport> Read(bool through_cache, const std::stop_token& stop,
                                      std::function<void(const absl::Status&)> on_error);
  absl::StatusOr<v1::HostReport> Receive(Exchange& exchange, const std::stop_token& stop);

  // After Read.
  const internal::FileOutcomes& file_outcomes() const { return file_outcomes_; }

  const Weights& weights() const { return *weights_; }

  std::unique_ptr<Region> TakeRegion(uint32_t device) { return weights_->TakeRegion(device); }

  // The rest are thread-safe, once the regions are taken.

  const HostPlan& plan() const { return host_plan_; }
  // This host's rank in the load.
  uint32_t index() const { return index_; }

  // A serialized v1::AttachResponse with the device's place in the job and its shards. It is built
  // on first use.
  const std::string& Describe(uint32_t device) const;

  // What is needed to reload one of this host's devices.
  const FileOrigins& origins() const { return origins_; }
  Storage& storage() const { return *io_.source.storage; }

 private:
  // The cached result of Describe for one device.
  struct Description {
    std::once_flag once;
    std::string bytes;
  };

  HostShards(const Host& host, LoadIo io, uint64_t load, uint32_t index,
             std::unique_ptr<const Plan> plan, HostPlan host_plan, Progress& progress);

  v1::HostReport Conclude();

  const Host& host_;
  const LoadIo io_;
  const uint64_t load_;
  const uint32_t index_;
  std::unique_ptr<const Plan> plan_;
  HostPlan host_plan_;
  Progress& progress_;
  Fallbacks fallbacks_;
  std::shared_ptr<HostFiles> files_;
  FileChecks::Options check_options_;
  internal::FileOutcomes file_outcomes_;
  FileOrigins origins_;
  std::optional<uint64_t> exchange_staging_bytes_;
  std::unique_ptr<Weights> weights_;
  mutable std::vector<Description> descriptions_;
  std::chrono::steady_clock::time_point started_;
};

}  // namespace weightlift
