#include "loader/plan/placement.h"

#include <algorithm>
#include <optional>

#include "absl/log/check.h"

namespace weightlift {
namespace {

uint64_t HostAlignment(const Plan& plan, uint32_t target) {
  return std::max<uint64_t>(CeilDiv(DTypeBits(plan.ShardSpecOf(target).dtype), 8),
                            plan.options().host_alignment);
}

// For each target whose shard starts a large run, the run's file offset.
std::vector<std::optional<uint64_t>> FindLargeRuns(const HostPlan& host, uint32_t device) {
  const Plan& plan = host.plan();
  std::vector<std::optional<uint64_t>> starts(plan.sharding().targets.size());
  const Plan::Source* first = nullptr;
  Range run;
  for (const Plan::Source& source : plan.sources()) {
    const std::span<const Put> puts = host.PutsOf(source);
    const auto put = std::ranges::find(puts, device, &Put::device);
    if (put == puts.end() || !put->copy.cast.none()) continue;
    const uint64_t begin = source.offset + put->copy.from;
    const bool whole_shard = put->copy.run_bytes == host.ShardBytes(source.target, device);
    if (begin % HostAlignment(plan, source.target) != 0) continue;
    if (!whole_shard) {
      // In a shard of several runs, the others mostly lie whole pages from the first.
      const bool aligned = put->copy.to % HostAlignment(plan, source.target) == 0;
      if (aligned && put->copy.contiguous() && put->copy.run_bytes >= kLargeRun &&
          !starts[source.target].has_value()) {
        starts[source.target] = begin - put->copy.to;
      }
      continue;
    }
    if (first == nullptr || first->file != source.file || begin != run.end) {
      first = &source;
      run.begin = begin;
    }
    run.end = begin + put->copy.run_bytes;
    if (run.size() >= kLargeRun) starts[first->target] = run.begin;
  }
  return starts;
}

std::vector<uint64_t> Place(const HostPlan& host, uint32_t device) {
  const bool host_memory = host.kind() == DeviceKind::kCpu;
  std::vector<uint64_t> offsets(host.plan().sharding().targets.size());
  std::vector<std::optional<uint64_t>> runs;
  if (host_memory) runs = FindLargeRuns(host, device);
  uint64_t end = 0;
  for (uint32_t target = 0; target < offsets.size(); ++target) {
    const uint64_t bytes = host.ShardBytes(target, device);
    if (bytes == 0) continue;
    end = RoundUp(end, host_memory ? HostAlignment(host.plan(), target) : kCudaAlignment);
    if (host_memory) end += (runs[target].value_or(end) - end) % kPageBytes;
    offsets[target] = end;
    end += bytes;
  }
  CHECK_LE(end, host.devices()[device].bytes);
  return offsets;
}

}  // namespace

Placement::Placement(const HostPlan& host) {
  for (uint32_t device = 0; device < host.devices().size(); ++device) {
    offsets_.push_back(Place(host, device));
  }
}

}  // namespace weightlift
