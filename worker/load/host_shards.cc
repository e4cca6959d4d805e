#include "worker/load/host_shards.h"

#include <algorithm>
#include <chrono>
#include <sstream>
#include <utility>

#include "base/small_file.h"
#include "base/status.h"
#include "loader/pipeline/pipeline.h"
#include "loader/plan/record.h"
#include "worker/exchange/exchange.h"
#include "worker/exchange/storage_source.h"
#include "worker/load/description.h"

namespace weightlift {
namespace {

// Not from getrusage, which counts the peak of whatever process started this one.
uint64_t PeakMemoryBytes() {
  std::istringstream status(ReadSmallFile("/proc/self/status").value_or(""));
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  uint64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * kKiB;
}

}  // namespace

HostShards::HostShards(const Host& host, LoadIo io, uint64_t load, uint32_t index,
                       std::unique_ptr<const Plan> plan, HostPlan host_plan, Progress& progress)
    : host_(host),
      io_(std::move(io)),
      load_(load),
      index_(index),
      plan_(std::move(plan)),
      host_plan_(std::move(host_plan)),
      progress_(progress),
      descriptions_(host.devices.size()) {}

absl::StatusOr<std::unique_ptr<HostShards>> HostShards::Prepare(
    const Host& host, LoadIo io, const internal::LoadRecord& record,
    const std::shared_ptr<const Manifest>& manifest, Progress& progress) {
  const auto index = static_cast<int>(std::ranges::find(record.workers(), host.worker_id) -
                                      record.workers().begin());
  const int64_t place = record.has_only_host() ? record.only_host() : index;
  const auto suits = [&](const internal::LoadRecord::Host& shape) {
    return shape.devices() == host.devices.size() &&
           shape.cuda() == (host.devices.front()->info().kind == DeviceKind::kCuda);
  };
  if (record.workers_size() != (record.has_only_host() ? 1 : record.hosts_size()) ||
      index >= record.workers_size() || place >= record.hosts_size() ||
      !suits(record.hosts(static_cast<int>(place)))) {
    return absl::AbortedError("the load was planned for other devices than this worker has");
  }

  WL_ASSIGN_OR_RETURN(Plan made, PlanOfRecord(manifest, record));
  auto plan = std::make_unique<const Plan>(std::move(made));
  WL_ASSIGN_OR_RETURN(HostPlan host_plan, HostPlan::Create(*plan, index));
  std::unique_ptr<HostShards> host_shards(new HostShards(
      host, std::move(io), record.id(), index, std::move(plan), std::move(host_plan), progress));
  host_shards->files_ = std::make_shared<HostFiles>(
      host_shards->storage(), host_shards->io_.source.PathFor(record), manifest, progress);
  const v1::LoadSpec& spec = record.request().spec();
  host_shards->check_options_ = {
      .verify = !spec.no_verify(), .cache = spec.cache(), .manifest = manifest};
  const bool may_lack = record.workers_size() > 1 && spec.strategy() != "local";
  WL_RETURN_IF_ERROR(host_shards->files_->Open(host_shards->host_plan_.files(), may_lack));
  return host_shards;
}

absl::StatusOr<std::unique_ptr<Exchange>> HostShards::JoinExchange(
    const internal::Command::Stage& stage, std::function<void()> changed) {
  if (host_.transport == nullptr) {
    return absl::FailedPreconditionError("this worker cannot reach others; use --strategy local");
  }
  WL_ASSIGN_OR_RETURN(const auto resident, ResidentOf(files_->manifest(), stage.resident_source()));
  ExchangePlan plan(*plan_, resident);
  exchange_staging_bytes_ = plan.staging().bytes();
  return Exchange::Open(
      {.load = load_,
       .plan = std::move(plan),
       .host = index_,
       .topology = stage.topology(),
       .transport = *host_.transport,
       .source = NewStorageSource(io_.source.storage, std::bind_front(&HostFiles::Get, files_),
                                  check_options_),
       .progress = progress_,
       .changed = std::move(changed),
       .devices = host_.devices});
}

absl::StatusOr<Footprint> HostShards::Allocate(const std::stop_token& stop) {
  started_ = std::chrono::steady_clock::now();
  Footprint footprint{.staging_bytes =
                          exchange_staging_bytes_.value_or(host_plan_.staging().bytes())};
  for (const DeviceNeeds& needs : host_plan_.devices()) {
    footprint.device_bytes.push_back(needs.bytes);
    footprint.scratch_bytes.push_back(needs.scratch_bytes);
    footprint.total_bytes += needs.weight_bytes;
  }
  const auto allocate = [&] {
    return io_.destination->Open(
        {host_plan_, host_.devices, host_.sharing, fallbacks_, progress_, stop});
  };
  WL_ASSIGN_OR_RETURN(Weights weights,
                      progress_.recorder->SetUp("allocate", footprint.total_bytes, allocate));
  weights_ = std::make_unique<Weights>(std::move(weights));
  footprint.lazy = host_plan_.kind() == DeviceKind::kCpu &&
                   (host_.sharing == Sharing::kPrivate || weights_->lacks_pages());
  if (!exchange_staging_bytes_.has_value()) footprint.total_bytes = host_plan_.storage_bytes();
  return footprint;
}

absl::StatusOr<v1::HostReport> HostShards::Read(bool through_cache, const std::stop_token& stop,
                                                std::function<void(const absl::Status&)> on_error) {
  for (const uint32_t file : host_plan_.files()) WL_RETURN_IF_ERROR(files_->Get(file).status());
  FileChecks checks(io_.source.storage, check_options_);
  WL_RETURN_IF_ERROR(checks.Begin(*weights_, files_->all(), progress_));
  WL_ASSIGN_OR_RETURN(
      const PassCounts counts,
      RunPipeline({storage(), files_->all(), *weights_, progress_, fallbacks_, stop,
                   std::move(on_error), through_cache || checks.reads_beside(), &checks}));
  WL_RETURN_IF_ERROR(checks.reads_beside() ? progress_.recorder->SetUp(
                                                 "verify", 0, [&] { return checks.Finish(stop); })
                                           : checks.Finish(stop));
  file_outcomes_ = checks.Outcomes();
  v1::HostReport report = Conclude();
  counts.reads.Report(report);
  report.set_in_place_bytes(counts.in_place);
  for (const uint32_t target : counts.overflowed) {
    report.add_overflowed_tensors(plan_->TensorOf(target).name);
  }
  return report;
}

absl::StatusOr<v1::HostReport> HostShards::Receive(Exchange& exchange,
                                                   const std::stop_token& stop) {
  WL_RETURN_IF_ERROR(exchange.Fill(*weights_, stop));
  return Conclude();
}

v1::HostReport HostShards::Conclude() {
  origins_ = std::exchange(files_, nullptr)->Origins();
  v1::HostReport report;
  report.set_seconds(
      std::chrono::duration<double>(std::chrono::steady_clock::now() - started_).count());
  report.set_peak_memory_bytes(PeakMemoryBytes());
  for (std::string& note : fallbacks_.notes()) report.add_fallbacks(std::move(note));
  return report;
}

const std::string& HostShards::Describe(uint32_t device) const {
  Description& description = descriptions_[device];
  std::call_once(description.once, [&] {
    description.bytes = DescribeDevice(host_plan_, weights_->placement(), device);
  });
  return description.bytes;
}

}  // namespace weightlift
