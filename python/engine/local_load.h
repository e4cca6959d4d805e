// Whole tensors onto this process's devices, with no coordinator.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/scan.h"
#include "loader/plan/host_plan.h"
#include "python/engine/memory.h"
#include "weightlift/v1/load.pb.h"

namespace weightlift {

struct LocalCheckpoint {
  // `spec` has no checkpoint and no layout. It holds for every load of the result.
  // `accept_doubt` is as in ScanOptions.
  static absl::StatusOr<LocalCheckpoint> Read(const std::string& path, v1::LoadSpec spec,
                                              bool accept_doubt);

  std::shared_ptr<const Manifest> manifest() const { return {scan, &scan->manifest}; }

  // What a load makes of one of the manifest's tensors.
  DType TypeOf(size_t tensor) const;

  std::shared_ptr<Storage> storage;
  std::shared_ptr<const Scan> scan;
  v1::LoadSpec spec;
  // As in PlanOptions.
  std::vector<std::string> keep_f32;
  // By tensor. Empty if the spec has no dtype.
  std::vector<DType> cast_types;
};

// Planned, with its files and devices open. Each device gets every tensor, and the plan's targets
// are the manifest's tensors.
struct LocalLoad {
  struct Options {
    std::vector<std::string> devices;
    std::optional<uint64_t> staging_bytes;
    // As in v1::LoadSpec.
    uint64_t alignment = 1;
    // The load is for RunInto.
    bool callers_memory = false;
  };

  // Tensors, and the warnings about them.
  struct Loaded {
    std::vector<HeldBytes> tensors;
    std::vector<std::string> warnings;
  };

  // DATA_LOSS if a file has changed since it was scanned.
  static absl::StatusOr<std::unique_ptr<LocalLoad>> Prepare(const LocalCheckpoint& checkpoint,
                                                            const Options& options);

  // The first device's tensors, in file order. They share one region.
  absl::StatusOr<Loaded> RunWhole(const std::stop_token& stop);

  // Writes each tensor, in file order, to its address on the one device, and gives the warnings.
  // Nothing is in flight on return, whatever the result.
  absl::StatusOr<std::vector<std::string>> RunInto(std::span<const Address> addresses,
                                                   const std::stop_token& stop);

  std::shared_ptr<Storage> storage;
  std::vector<std::unique_ptr<File>> files;
  std::vector<std::shared_ptr<Device>> devices;
  std::optional<Plan> plan;
  std::optional<HostPlan> host;
  Fallbacks fallbacks;
};

}  // namespace weightlift
