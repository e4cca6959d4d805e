// Whole tensors onto this process's devices, with no coordinator.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/scan.h"
#include "loader/plan/host_plan.h"
#include "python/engine/memory.h"

namespace weightlift {

struct LocalCheckpoint {
  static absl::StatusOr<LocalCheckpoint> Read(std::string path, const ScanOptions& options);

  std::string path;
  std::shared_ptr<const Manifest> manifest;
  std::vector<std::string> warnings;
  std::string fingerprint;
};

// Planned, with its files and devices open. Each device gets every tensor, and the plan's targets
// are the manifest's tensors.
struct LocalLoad {
  struct Options {
    std::vector<std::string> devices;
    std::optional<uint64_t> staging_bytes;
    // As PlanOptions::host_alignment.
    uint64_t alignment = 1;
  };

  // DATA_LOSS if a file has changed since it was scanned.
  static absl::StatusOr<std::unique_ptr<LocalLoad>> Prepare(const LocalCheckpoint& checkpoint,
                                                            const Options& options);

  // The first device's tensors, in file order. They share one region.
  absl::StatusOr<std::vector<HeldBytes>> RunWhole(const std::stop_token& stop);

  std::unique_ptr<Storage> storage;
  std::vector<std::unique_ptr<File>> files;
  std::vector<std::shared_ptr<Device>> devices;
  std::optional<Plan> plan;
  std::optional<HostPlan> host;
  Fallbacks fallbacks;
};

}  // namespace weightlift
