#include "loader/plan/plan.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "loader/checkpoint/messages.h"

namespace weightlift {
namespace {

// Blocks of two pages, for each of the four slots that an exchange needs.
constexpr uint64_t kStagingToStraddle = 8 * kPageBytes;

}  // namespace

absl::StatusOr<Plan> Plan::Create(std::shared_ptr<const Manifest> manifest, Sharding sharding,
                                  std::vector<HostShape> hosts, PlanOptions options) {
  CHECK_GE(options.staging_bytes, kPageBytes);
  Plan plan;
  uint32_t devices = options.devices_before;
  for (const HostShape& host : hosts) {
    if (options.max_buffer_bytes < BufferGranularity(host.kind)) {
      return absl::InvalidArgumentError(absl::StrCat("--max-buffer-bytes must be at least ",
                                                     FormatBytes(BufferGranularity(host.kind)),
                                                     " on ", DeviceKindName(host.kind)));
    }
    plan.first_devices_.push_back(devices);
    devices += host.devices;
  }

  plan.manifest_ = std::move(manifest);
  plan.sharding_ = std::move(sharding);
  plan.hosts_ = std::move(hosts);
  plan.options_ = std::move(options);
  plan.remote_ = std::ranges::any_of(plan.manifest_->files(), &StoredFile::remote);
  plan.FindSources();
  plan.FindSuccessors();
  if (plan.straddles_ && plan.options_.staging_bytes < kStagingToStraddle) {
    return absl::InvalidArgumentError(
        absl::StrCat("--staging-bytes must be at least ", FormatBytes(kStagingToStraddle),
                     " to cast tensors that are not aligned in their file"));
  }
  return plan;
}

absl::Status Plan::AcceptOverflow(uint32_t target) const {
  if (options_.allow_overflow) return absl::OkStatus();
  const StoredTensor& tensor = TensorOf(target);
  return Refusal("the cast from ", DTypeName(tensor.dtype), " to ",
                 DTypeName(ShardSpecOf(target).dtype), " makes finite values of ",
                 Quote(tensor.name),
                 " infinite; use a dtype with a wider range, or accept that with --allow-overflow "
                 "(in Python, allow_overflow=True)");
}

void Plan::FindSources() {
  spec_uses_.resize(sharding_.shard_specs.size());
  forms_of_spec_.resize(sharding_.shard_specs.size());
  sources_.reserve(sharding_.targets.size());
  absl::flat_hash_map<std::tuple<uint32_t, Dims, Dims>, uint32_t> known_forms;
  for (uint32_t target = 0; target < sharding_.targets.size(); ++target) {
    const uint32_t spec = sharding_.targets[target].spec;
    const StoredTensor& tensor = TensorOf(target);
    ++spec_uses_[spec];
    for (const Piece& piece : tensor.pieces) {
      const auto [known, is_new] =
          known_forms.try_emplace({spec, piece.origin, piece.shape}, forms_.size());
      const uint32_t form = known->second;
      if (is_new) {
        forms_.push_back({target, &piece, ElementCount(piece.shape) * DTypeBits(tensor.dtype) / 8});
        forms_of_spec_[spec].push_back(form);
      }
      ++forms_[form].uses;
      sources_.push_back(
          {.offset = piece.offset, .file = piece.file, .target = target, .form = form});
      straddles_ = straddles_ || piece.offset % CastOf(target).unit() != 0;
    }
  }
  const auto place = [&](const Source& source) {
    return std::tuple(options_.tensor_by_tensor ? source.target : 0, source.file, source.offset);
  };
  if (!std::ranges::is_sorted(sources_, {}, place)) std::ranges::sort(sources_, {}, place);
}

void Plan::FindSuccessors() {
  absl::flat_hash_map<std::tuple<uint32_t, uint32_t, uint64_t>, size_t> known_successors;
  for (uint32_t i = 0; i + 1 < sources_.size(); ++i) {
    const Source& next = sources_[i + 1];
    Form& form = forms_[sources_[i].form];
    const uint64_t distance = next.offset - sources_[i].offset;
    if (next.file != sources_[i].file || distance - form.bytes > max_gap_between()) continue;
    const auto [known, is_new] = known_successors.try_emplace(
        {sources_[i].form, next.form, distance}, form.successors.size());
    if (is_new) form.successors.push_back({.form = next.form, .distance = distance});
    form.successors[known->second].sources.push_back(i);
  }
}

}  // namespace weightlift
