#include "fuzz/plan_checks.h"

#include <set>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/numeric/int128.h"
#include "base/status.h"
#include "fuzz/targets.h"
#include "loader/plan/host_plan.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

void CheckBoxWithin(const Dims& origin, const Dims& extent, const Dims& shape) {
  CHECK(origin.size() == shape.size() && extent.size() == shape.size());
  for (size_t d = 0; d < shape.size(); ++d) {
    CHECK(extent[d] > 0 && extent[d] <= shape[d] && origin[d] <= shape[d] - extent[d])
        << FormatDims(extent) << " at " << FormatDims(origin) << " in " << FormatDims(shape);
  }
}

void CheckShardSpec(const ShardSpec& spec, uint32_t devices) {
  // Boxes of a shard spec are equal or disjoint, so the distinct ones add up to the tensor.
  std::set<std::pair<Dims, Dims>> boxes;
  for (uint32_t device = 0; device < devices; ++device) {
    const Shard shard = spec.ShardOn(device);
    uint64_t filled = 0;
    for (const Fill& fill : shard.fills) {
      CheckBoxWithin(fill.from, fill.extent, spec.shape);
      CheckBoxWithin(fill.to, fill.extent, shard.shape);
      filled += ElementCount(fill.extent);
      boxes.emplace(fill.from, fill.extent);
    }
    CHECK_EQ(filled, ElementCount(shard.shape));
  }
  absl::uint128 given = 0;
  for (const auto& [origin, extent] : boxes) given += ElementCount(extent);
  CHECK_EQ(given, ElementCount(spec.shape));
}

void CheckPuts(const HostPlan& host) {
  const Plan& plan = host.plan();
  std::vector<uint64_t> filled(host.devices().size());
  for (const Plan::Source& source : plan.sources()) {
    for (const Put& put : host.PutsOf(source)) {
      const StridedCopy& copy = put.copy;
      CHECK_LE(copy.SourceHull().end, plan.forms()[source.form].bytes);
      uint64_t end = copy.to + copy.cast.ResultBytes(copy.run_bytes);
      for (const Stride& stride : copy.strides) end += (stride.count - 1) * stride.to;
      CHECK_LE(end, host.ShardBytes(source.target, put.device));
      filled[put.device] += copy.ResultBytes();
    }
  }
  for (size_t device = 0; device < filled.size(); ++device) {
    CHECK_EQ(filled[device], host.devices()[device].weight_bytes);
    CHECK_LE(filled[device], host.devices()[device].bytes);
  }
}

}  // namespace

absl::Status PlanAndCheck(std::shared_ptr<const Manifest> manifest, v1::LoadSpec spec,
                          uint32_t devices_each) {
  spec.set_checkpoint("model");
  const std::vector<HostShape> hosts(2, {.devices = devices_each});
  WL_ASSIGN_OR_RETURN(const Plan plan, MakePlan(std::move(manifest), spec, hosts));
  for (const std::string& warning : plan.sharding().warnings) CheckPlainText(warning);

  std::set<std::string_view> names;
  uint64_t bytes = 0;
  for (uint32_t target = 0; target < plan.sharding().targets.size(); ++target) {
    const StoredTensor& tensor = plan.TensorOf(target);
    CHECK(names.insert(tensor.name).second);
    CHECK(tensor.shape == plan.ShardSpecOf(target).shape);
    bytes += tensor.bytes();
  }
  CHECK(plan.sharding().skipped > 0 || bytes == plan.manifest().bytes());
  for (const ShardSpec& each : plan.sharding().shard_specs)
    CheckShardSpec(each, hosts.size() * devices_each);
  for (uint32_t index = 0; index < hosts.size(); ++index) {
    WL_ASSIGN_OR_RETURN(const HostPlan host, HostPlan::Create(plan, index));
    CheckPuts(host);
  }
  return absl::OkStatus();
}

}  // namespace weightlift
