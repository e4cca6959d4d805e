#include "loader/plan/host_plan.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/plan/fills.h"
#include "loader/plan/read_volume.h"

namespace weightlift {
namespace {

constexpr uint64_t kMaxBuffers = 4096;
constexpr uint64_t kMaxBlockBytes = 8 * kMiB;
constexpr uint64_t kMaxSlots = 256;
// Enough to copy out of the page cache as fast as a PCIe 5 link takes it.
constexpr uint64_t kLanesPerLink = 16;
// Beyond this many links, the host's memory is the limit.
constexpr uint64_t kMaxLinks = 4;

// `links` is how many GPUs are fed at once, or 1.
Staging StagingFor(uint64_t storage_bytes, uint64_t budget, uint64_t least_block, uint64_t links) {
  if (storage_bytes == 0) return {};
  // A small budget or a small read gets smaller blocks, so that several are still in flight.
  const uint64_t wanted = std::min(budget / 16, std::max(storage_bytes / 16, 256 * kKiB));
  // More lanes divide the same budget, unless it is large enough for whole blocks.
  const uint64_t lanes = kLanesPerLink * links;
  const uint64_t largest = RoundDown(
      std::clamp(budget / (2 * lanes), kMaxBlockBytes / links, kMaxBlockBytes), kPageBytes);
  const uint64_t block = std::clamp(RoundDown(wanted, kPageBytes), least_block, largest);
  const uint64_t slots =
      std::min({std::max(budget, block) / block, CeilDiv(storage_bytes, block), kMaxSlots});
  // Two slots a lane let it read into one while a device copies from the other.
  return {.block_bytes = block,
          .slots = static_cast<uint32_t>(slots),
          .lanes = static_cast<uint32_t>(std::clamp<uint64_t>(slots / 2, 1, lanes))};
}

}  // namespace

absl::StatusOr<HostPlan> HostPlan::Create(const Plan& plan, uint32_t host) {
  HostPlan result(plan, host, plan.FirstDevice(host), plan.hosts()[host].devices);
  WL_RETURN_IF_ERROR(result.Measure(plan.options().staging_bytes));
  return result;
}

HostPlan HostPlan::OfDevice(uint32_t device, uint64_t staging_bytes) const {
  HostPlan result(*plan_, host_, first_device_ + device, 1);
  CHECK_OK(result.Measure(staging_bytes));  // Each check is of one device, and has passed before.
  return result;
}

absl::Status HostPlan::Measure(uint64_t staging_bytes) {
  const std::vector<ShardSpec>& shard_specs = plan_->sharding().shard_specs;
  shard_bytes_.resize(shard_specs.size() * devices_.size());
  puts_.resize(plan_->forms().size());
  for (uint32_t spec = 0; spec < shard_specs.size(); ++spec) {
    for (uint32_t device = 0; device < devices_.size(); ++device) {
      if (shard_specs[spec].IsOn(first_device_ + device))
        WL_RETURN_IF_ERROR(PlanForms(spec, device));
    }
  }
  WL_RETURN_IF_ERROR(MeasureDevices());
  storage_bytes_ = ReadVolume(*plan_, puts_);
  // An object store needs large reads, and is slower than one link.
  const bool one_link = kind() == DeviceKind::kCpu || plan_->remote();
  staging_ = StagingFor(storage_bytes_, staging_bytes, (plan_->straddles() ? 2 : 1) * kPageBytes,
                        one_link ? 1 : std::min<uint64_t>(devices_.size(), kMaxLinks));
  if (kind() == DeviceKind::kCuda) MeasureScratch();
  return absl::OkStatus();
}

absl::Status HostPlan::PlanForms(uint32_t spec, uint32_t device) {
  const Shard shard = plan_->sharding().shard_specs[spec].ShardOn(first_device() + device);
  shard_bytes_[spec * devices_.size() + device] =
      plan_->sharding().shard_specs[spec].BytesOf(shard);
  for (const uint32_t index : plan_->FormsOf(spec)) {
    const Plan::Form& form = plan_->forms()[index];
    for (const Fill& fill : shard.fills) {
      const std::optional<Fill> part = PartIn(form.piece->origin, form.piece->shape, fill);
      if (!part.has_value()) continue;
      const StoredTensor& tensor = plan_->TensorOf(form.target);
      std::optional<StridedCopy> copy =
          CopyOfFill(*part, tensor.dtype, *form.piece, plan_->CastOf(form.target), shard.shape);
      if (!copy.has_value()) {
        return absl::InvalidArgumentError(absl::StrCat(
            "cannot split ", Quote(tensor.name), " of shape ", FormatDims(tensor.shape),
            ": the cut for device ", first_device() + device, " falls inside a byte, since ",
            DTypeName(tensor.dtype), " packs elements into ", DTypeBits(tensor.dtype),
            " bits; give its rule a granule of whole bytes, or leave that dimension whole"));
      }
      puts_[index].push_back(
          {.device = device, .copy = *std::move(copy), .view = fill.view_index()});
    }
  }
  return absl::OkStatus();
}

absl::Status HostPlan::MeasureDevices() {
  // The bound must hold in any order of shards, so that measuring never walks the tensors. In host
  // memory it pads each to the widest element, and adds a page for each large run there could be.
  const bool host_memory = kind() == DeviceKind::kCpu;
  const uint64_t padding_unit =
      host_memory ? std::max<uint64_t>(8, plan_->options().host_alignment) : kCudaAlignment;
  const uint64_t granularity = BufferGranularity(kind());
  const uint64_t largest = RoundDown(plan_->options().max_buffer_bytes, granularity);
  for (uint32_t device = 0; device < devices_.size(); ++device) {
    DeviceNeeds& needs = devices_[device];
    uint64_t shards = 0;
    for (size_t spec = 0; spec < plan_->spec_uses().size(); ++spec) {
      const uint64_t bytes = shard_bytes_[spec * devices_.size() + device];
      const uint64_t uses = bytes > 0 ? plan_->spec_uses()[spec] : 0;
      needs.weight_bytes += uses * bytes;
      needs.bytes += uses * RoundUp(bytes, padding_unit);
      shards += uses;
    }
    if (host_memory) needs.bytes += kPageBytes * std::min(shards, needs.weight_bytes / kLargeRun);
    needs.bytes = plan_->options().callers_memory ? 0 : RoundUp(needs.bytes, granularity);
    if (CeilDiv(needs.bytes, largest) > kMaxBuffers) {
      return absl::InvalidArgumentError(
          absl::StrCat("device ", first_device() + device, " would hold ", FormatBytes(needs.bytes),
                       " in more than ", kMaxBuffers, " buffers; raise --max-buffer-bytes"));
    }
    needs.buffers.assign(needs.bytes / largest, largest);
    if (needs.bytes % largest != 0) needs.buffers.push_back(needs.bytes % largest);
  }
  return absl::OkStatus();
}

void HostPlan::MeasureScratch() {
  for (const std::vector<Put>& puts : puts_) {
    for (const Put& put : puts) {
      if (put.copy.cast.none()) continue;
      devices_[put.device].scratch_bytes = staging_.lanes * kCastScratchBytes;
    }
  }
}

std::vector<uint32_t> HostPlan::files() const {
  std::vector<uint32_t> files;
  for (const Plan::Source& source : plan_->sources()) {
    if (PutsOf(source).empty() || (!files.empty() && files.back() == source.file)) continue;
    files.push_back(source.file);
  }
  std::ranges::sort(files);
  files.erase(std::ranges::unique(files).begin(), files.end());
  return files;
}

}  // namespace weightlift
