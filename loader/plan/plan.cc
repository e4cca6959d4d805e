#include "loader/plan/plan.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "loader/base/text.h"

namespace weightlift {

absl::StatusOr<Plan> Plan::Create(std::shared_ptr<const Manifest> manifest, Sharding sharding,
                                  std::vector<HostShape> hosts, PlanOptions options) {
  CHECK_GE(options.staging_bytes, kPageBytes);
  Plan plan;
  uint32_t devices = 0;
  for (const HostShape& host : hosts) {
    if (options.max_buffer_bytes < BufferGranularity(host.kind)) {
      return absl::InvalidArgumentError(absl::StrCat("--max-buffer-bytes must be at least ",
                                                     FormatBytes(BufferGranularity(host.kind)),
                                                     " on ", DeviceKindName(host.kind)));
    }
    plan.first_devices_.push_back(devices);
    devices += host.devices;
  }

  plan.cut_uses_.resize(sharding.cuts.size());
  plan.sources_.reserve(sharding.targets.size());
  absl::flat_hash_map<std::tuple<uint32_t, Dims, Dims>, uint32_t> known_forms;
  for (uint32_t target = 0; target < sharding.targets.size(); ++target) {
    const auto [tensor, cut] = sharding.targets[target];
    ++plan.cut_uses_[cut];
    for (const Piece& piece : manifest->tensors()[tensor].pieces) {
      const auto [form, is_new] =
          known_forms.try_emplace({cut, piece.origin, piece.shape}, plan.forms_.size());
      if (is_new) plan.forms_.push_back({.target = target, .piece = &piece});
      plan.sources_.push_back(
          {.offset = piece.offset, .file = piece.file, .target = target, .form = form->second});
    }
  }
  std::ranges::sort(plan.sources_, {},
                    [](const Source& source) { return std::pair(source.file, source.offset); });

  plan.manifest_ = std::move(manifest);
  plan.sharding_ = std::move(sharding);
  plan.hosts_ = std::move(hosts);
  plan.options_ = options;
  return plan;
}

}  // namespace weightlift
