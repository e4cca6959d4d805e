#include "python/engine/local_load.h"

#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/checkpoint/verify.h"
#include "loader/device/device_spec.h"
#include "loader/family/precision.h"
#include "loader/pipeline/pipeline.h"
#include "loader/plan/spec.h"
#include "loader/request/request.h"
#include "loader/storage/address.h"
#include "loader/storage/registry.h"

namespace weightlift {
namespace {

// Reads the files into `weights`, and gives the warnings.
absl::StatusOr<std::vector<std::string>> FillWeights(LocalLoad& load, const Weights& weights,
                                                     Progress& progress,
                                                     const std::stop_token& stop) {
  WL_ASSIGN_OR_RETURN(const ReadCounts counts, RunPipeline({.storage = *load.storage,
                                                            .files = load.files,
                                                            .weights = weights,
                                                            .progress = progress,
                                                            .fallbacks = load.fallbacks,
                                                            .stop = stop}));
  if (counts.overflowed.empty()) return std::vector<std::string>();
  std::vector<std::string> names;
  names.reserve(counts.overflowed.size());
  for (const uint32_t target : counts.overflowed) names.push_back(load.plan->TensorOf(target).name);
  return std::vector{OverflowWarning(names)};
}

}  // namespace

absl::StatusOr<LocalCheckpoint> LocalCheckpoint::Read(const std::string& path, v1::LoadSpec spec,
                                                      bool accept_doubt) {
  if (path.empty()) return absl::InvalidArgumentError("no checkpoint is named");
  std::shared_ptr<Storage> storage = NewAnyStorage(path);
  ScanOptions options = ScanOptionsOf(spec);
  options.accept_doubt = accept_doubt;
  WL_ASSIGN_OR_RETURN(Scan scan, ScanCheckpoint(*storage, WithoutSecrets(path), options));
  spec.set_checkpoint(Printable(scan.checkpoint));
  LocalCheckpoint checkpoint{.storage = std::move(storage),
                             .scan = std::make_shared<const Scan>(std::move(scan)),
                             .spec = std::move(spec)};
  if (checkpoint.spec.dtype().empty()) return checkpoint;
  WL_ASSIGN_OR_RETURN(checkpoint.keep_f32,
                      NamesKeptInF32(*checkpoint.storage, checkpoint.scan->checkpoint,
                                     checkpoint.scan->manifest, checkpoint.spec.dtype()));
  WL_ASSIGN_OR_RETURN(const Plan plan, MakePlan(checkpoint.manifest(), checkpoint.spec,
                                                {HostShape()}, {.keep_f32 = checkpoint.keep_f32}));
  for (uint32_t target = 0; target < plan.sharding().targets.size(); ++target) {
    checkpoint.cast_types.push_back(plan.ShardSpecOf(target).dtype);
  }
  return checkpoint;
}

DType LocalCheckpoint::TypeOf(size_t tensor) const {
  return cast_types.empty() ? scan->manifest.tensors()[tensor].dtype : cast_types[tensor];
}

absl::StatusOr<std::unique_ptr<LocalLoad>> LocalLoad::Prepare(const LocalCheckpoint& checkpoint,
                                                              const Options& options) {
  WL_ASSIGN_OR_RETURN(const std::vector<DeviceInfo> found, FindDevices(options.devices));
  v1::LoadSpec spec = checkpoint.spec;
  if (options.staging_bytes.has_value()) spec.set_staging_bytes(*options.staging_bytes);
  spec.set_alignment(options.alignment);
  const HostShape shape{.kind = found.front().kind, .devices = static_cast<uint32_t>(found.size())};

  auto load = std::make_unique<LocalLoad>();
  WL_ASSIGN_OR_RETURN(load->plan, MakePlan(checkpoint.manifest(), spec, {shape},
                                           {.callers_memory = options.callers_memory,
                                            .keep_f32 = checkpoint.keep_f32}));
  WL_ASSIGN_OR_RETURN(load->host, HostPlan::Create(*load->plan, 0));
  load->storage = checkpoint.storage;
  const Manifest& manifest = checkpoint.scan->manifest;
  WL_ASSIGN_OR_RETURN(load->files,
                      OpenVerified(*load->storage, checkpoint.scan->checkpoint, manifest,
                                   load->host->files(), {.scanned_here = true}));
  for (const DeviceInfo& info : found) {
    WL_ASSIGN_OR_RETURN(load->devices.emplace_back(), OpenDevice(info));
  }
  return load;
}

absl::StatusOr<LocalLoad::Loaded> LocalLoad::RunWhole(const std::stop_token& stop) {
  const uint64_t bytes = host->devices().front().bytes;
  const uint64_t scratch_bytes = host->devices().front().scratch_bytes;
  WL_RETURN_IF_ERROR(CheckRoom(devices, bytes + scratch_bytes, host->staging().bytes()));
  std::vector<Device*> targets;
  targets.reserve(devices.size());
  for (const std::shared_ptr<Device>& device : devices) targets.push_back(device.get());
  Progress progress;
  WL_ASSIGN_OR_RETURN(Weights weights, Weights::Allocate(*host, targets, Sharing::kPrivate,
                                                         fallbacks, progress, stop));
  Loaded loaded;
  WL_ASSIGN_OR_RETURN(loaded.warnings, FillWeights(*this, weights, progress, stop));
  const HeldBytes whole = HoldRegion(devices.front(), weights.TakeRegion(0), bytes);
  for (uint32_t i = 0; i < plan->sharding().targets.size(); ++i) {
    loaded.tensors.push_back(
        PartOf(whole, weights.placement().Offset(i, 0), host->ShardBytes(i, 0)));
  }
  return loaded;
}

absl::StatusOr<std::vector<std::string>> LocalLoad::RunInto(std::span<const Address> addresses,
                                                            const std::stop_token& stop) {
  CHECK(plan->options().callers_memory && devices.size() == 1);
  if (addresses.size() != plan->sharding().targets.size()) {
    return absl::InvalidArgumentError("there must be one address for each tensor");
  }
  for (uint32_t i = 0; i < addresses.size(); ++i) {
    if (addresses[i] != 0 || host->ShardBytes(i, 0) == 0) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("there is no memory for ", Quote(plan->TensorOf(i).name)));
  }
  WL_RETURN_IF_ERROR(
      CheckRoom(devices, host->devices().front().scratch_bytes, host->staging().bytes()));
  Device* const device = devices.front().get();
  std::vector<std::vector<Address>> by_device(1);
  by_device.front().assign(addresses.begin(), addresses.end());
  const Weights weights = Weights::Borrow(*host, {&device, 1}, Placement(std::move(by_device)));
  Progress progress;
  return FillWeights(*this, weights, progress, stop);
}

}  // namespace weightlift
