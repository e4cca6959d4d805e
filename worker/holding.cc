#include "worker/holding.h"

#include <algorithm>
#include <chrono>
#include <fstream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "loader/base/status.h"
#include "loader/base/text.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/checkpoint/verify.h"
#include "loader/pipeline/pipeline.h"
#include "loader/plan/spec.h"
#include "worker/description.h"

namespace weightlift {
namespace {

// Not from getrusage, which counts the peak of whatever process started this one.
uint64_t PeakMemoryBytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  uint64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * kKiB;
}

}  // namespace

Holding::Holding(const Host& host, std::unique_ptr<const Plan> plan, HostPlan host_plan,
                 Progress& progress)
    : host_(host),
      plan_(std::move(plan)),
      host_plan_(std::move(host_plan)),
      progress_(progress),
      descriptions_(host.devices.size()) {}

absl::StatusOr<std::unique_ptr<Holding>> Holding::Prepare(const Host& host,
                                                          const internal::LoadRecord& record,
                                                          const internal::Command::Prepare& command,
                                                          Progress& progress) {
  std::vector<HostShape> shapes;
  for (const internal::Command::Prepare::Host& shape : command.hosts()) {
    shapes.push_back({shape.cuda() ? DeviceKind::kCuda : DeviceKind::kCpu, shape.devices()});
  }
  const size_t index =
      std::ranges::find(record.workers(), host.worker_id) - record.workers().begin();
  if (std::cmp_not_equal(shapes.size(), record.workers_size()) || index >= shapes.size() ||
      shapes[index].devices != host.devices.size() ||
      shapes[index].kind != host.devices.front()->info().kind) {
    return absl::AbortedError("the load was planned for other devices than this worker has");
  }

  WL_ASSIGN_OR_RETURN(Manifest manifest, DecodeManifest(command.manifest()));
  WL_ASSIGN_OR_RETURN(Plan made, MakePlan(std::make_shared<const Manifest>(std::move(manifest)),
                                          record.request().spec(), std::move(shapes)));
  auto plan = std::make_unique<const Plan>(std::move(made));
  WL_ASSIGN_OR_RETURN(HostPlan host_plan, HostPlan::Create(*plan, index));
  std::unique_ptr<Holding> holding(
      new Holding(host, std::move(plan), std::move(host_plan), progress));
  WL_ASSIGN_OR_RETURN(
      holding->files_,
      OpenVerified(*host.storage, host.CheckpointOf(record), holding->plan_->manifest(),
                   holding->host_plan_.files(), [&] { ++progress.steps; }));
  holding->origins_.resize(holding->files_.size());
  for (const uint32_t i : holding->host_plan_.files()) {
    const File& file = *holding->files_[i];
    // A known identity vouches for the file, but not for what the manifest says of it.
    if (file.size() != holding->plan_->manifest().files()[i].size) {
      return absl::InvalidArgumentError(
          absl::StrCat("the manifest has the wrong size for ", Printable(file.path())));
    }
    holding->origins_[i] = {.path = file.path(), .identity = file.identity()};
  }
  return holding;
}

absl::StatusOr<Footprint> Holding::Allocate(const std::stop_token& stop) {
  started_ = std::chrono::steady_clock::now();
  WL_ASSIGN_OR_RETURN(Weights weights, Weights::Allocate(host_plan_, host_.devices, host_.sharing,
                                                         fallbacks_, progress_, stop));
  weights_ = std::make_unique<Weights>(std::move(weights));
  Footprint footprint{.staging_bytes = host_plan_.staging().bytes(),
                      .storage_bytes = host_plan_.storage_bytes()};
  for (const DeviceNeeds& needs : host_plan_.devices()) {
    footprint.device_bytes.push_back(needs.bytes);
  }
  return footprint;
}

absl::StatusOr<v1::HostReport> Holding::Fill(const std::stop_token& stop,
                                             std::function<void(const absl::Status&)> on_error) {
  const std::vector<std::unique_ptr<File>> files = std::move(files_);
  WL_ASSIGN_OR_RETURN(const ReadCounts counts,
                      RunPipeline({*host_.storage, files, *weights_, progress_, fallbacks_, stop,
                                   std::move(on_error)}));
  v1::HostReport report;
  report.set_seconds(
      std::chrono::duration<double>(std::chrono::steady_clock::now() - started_).count());
  report.set_storage_bytes(counts.total());
  report.set_cached_bytes(counts.cached);
  report.set_direct_bytes(counts.direct);
  report.set_buffered_bytes(counts.buffered);
  report.set_in_place_bytes(counts.in_place);
  report.set_peak_memory_bytes(PeakMemoryBytes());
  for (std::string& note : fallbacks_.notes()) report.add_fallbacks(std::move(note));
  return report;
}

const std::string& Holding::Describe(uint32_t device) const {
  Description& description = descriptions_[device];
  std::call_once(description.once, [&] {
    description.bytes = DescribeDevice(host_plan_, weights_->placement(), device);
  });
  return description.bytes;
}

absl::StatusOr<std::vector<std::unique_ptr<File>>> Holding::Reopen(const HostPlan& plan) const {
  std::vector<std::unique_ptr<File>> files(origins_.size());
  for (const uint32_t i : plan.files()) {
    absl::StatusOr<std::unique_ptr<File>> file = host_.storage->Open(origins_[i].path);
    // These two pass, and say nothing about the file.
    if (absl::IsResourceExhausted(file.status()) || absl::IsUnavailable(file.status())) {
      return file.status();
    }
    if (!file.ok()) {
      return absl::FailedPreconditionError(
          absl::StrCat(file.status().message(), "; load it again"));
    }
    if ((*file)->identity() != origins_[i].identity) {
      return absl::FailedPreconditionError(absl::StrCat(
          Printable(origins_[i].path), " has changed since the model was loaded; load it again"));
    }
    files[i] = *std::move(file);
  }
  return files;
}

}  // namespace weightlift
