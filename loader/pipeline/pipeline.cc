#include "loader/pipeline/pipeline.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/totals.h"
#include "loader/device/numa.h"
#include "loader/pipeline/block_router.h"
#include "loader/pipeline/lane.h"

namespace weightlift {
namespace {

// The state that the lanes share: the stream of blocks, the first error and the counts.
class Pass {
 public:
  Pass(const PipelineArgs& args, std::vector<NumaNode> devices, std::span<const NumaNode> lanes)
      : args_(args),
        blocks_(args.weights.plan(), args.weights.placement()),
        router_([this] { return blocks_.Next(); }, std::move(devices), lanes) {}

  std::optional<Block> Next(NumaNode node) {
    const std::scoped_lock lock(mutex_);
    if (args_.stop.stop_requested()) status_.Update(absl::CancelledError("the load was cancelled"));
    return status_.ok() ? router_.Next(node) : std::nullopt;
  }

  void EndLane(const absl::Status& status, const ReadCounts& counts) {
    const std::scoped_lock lock(mutex_);
    if (status_.ok() && !status.ok() && args_.on_error != nullptr) args_.on_error(status);
    status_.Update(status);
    counts_.cached += counts.cached;
    counts_.direct += counts.direct;
    counts_.buffered += counts.buffered;
    counts_.in_place += counts.in_place;
    counts_.overflowed.insert(counts.overflowed.begin(), counts.overflowed.end());
  }

  // Once all lanes have ended.
  absl::StatusOr<ReadCounts> Result() const {
    WL_RETURN_IF_ERROR(status_);
    return counts_;
  }

 private:
  const PipelineArgs& args_;
  std::mutex mutex_;
  BlockStream blocks_;
  BlockRouter router_;
  absl::Status status_;
  ReadCounts counts_;
};

}  // namespace

void ReadCounts::Add(const File& file, Route route, uint64_t bytes) {
  ProcessTotals& totals = Totals();
  const auto add = [&](uint64_t& own, std::atomic<uint64_t>& total) {
    own += bytes;
    (file.remote() ? totals.remote_bytes : total).fetch_add(bytes, std::memory_order_relaxed);
  };
  if (route == Route::kCached) add(cached, totals.cached_bytes);
  if (route == Route::kDirect) add(direct, totals.direct_bytes);
  if (route == Route::kBuffered) add(buffered, totals.buffered_bytes);
}

absl::StatusOr<ReadCounts> RunPipeline(const PipelineArgs& args) {
  const HostPlan& plan = args.weights.plan();
  const Staging& staging = plan.staging();
  if (staging.slots == 0) return ReadCounts{};

  std::vector<NumaNode> device_nodes;
  std::map<NumaNode, std::vector<int>> cores{{std::nullopt, {}}};
  std::map<int, size_t> core_counts;
  for (const Device* device : args.weights.devices()) {
    const NumaNode node = device_nodes.emplace_back(device->info().numa_node);
    if (!node.has_value() || cores.contains(node)) continue;
    core_counts[*node] = (cores[node] = UsableCoresOn(*node)).size();
  }
  const int lanes = std::min(static_cast<int>(staging.lanes), UsableCores());
  const std::vector<NumaNode> nodes = PlaceLanes(lanes, device_nodes, std::move(core_counts));

  const auto slots_before = [&](size_t lane) { return staging.slots * lane / lanes; };
  StagingRing::Shape shape{.kind = plan.kind(), .slot_bytes = staging.block_bytes};
  for (int i = 0; i < lanes; ++i) shape.nodes.resize(slots_before(i + 1), nodes[i]);
  WL_ASSIGN_OR_RETURN(const StagingRing::Lease ring,
                      StagingRing::Take(std::move(shape), args.fallbacks));

  Pass pass(args, std::move(device_nodes), nodes);
  CHECK_OK(ParallelFor(lanes, lanes, [&](size_t i) {
    const ScopedAffinity affinity(cores.at(nodes[i]));
    Track track(args.progress.recorder, ThreadRole::kReading, absl::StrCat("lane ", i));
    Lane lane(args, track, *ring, {slots_before(i), slots_before(i + 1)},
              [&] { return pass.Next(nodes[i]); });
    const absl::Status status = lane.Run();
    pass.EndLane(status, lane.counts());
    return absl::OkStatus();
  }));

  WL_ASSIGN_OR_RETURN(ReadCounts counts, pass.Result());
  for (const uint32_t file : plan.files()) WL_RETURN_IF_ERROR(args.files[file]->CheckUnchanged());
  for (const uint32_t target : counts.overflowed) {
    WL_RETURN_IF_ERROR(plan.plan().AcceptOverflow(target));
  }
  return counts;
}

}  // namespace weightlift
