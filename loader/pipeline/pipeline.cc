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
#include "loader/device/numa.h"
#include "loader/pipeline/block_router.h"
#include "loader/pipeline/lane.h"

namespace weightlift {
namespace {

constexpr Activity kAwaitConsumerActivity{"wait for the consumer", Cost::kNothing};

// The state that the lanes share: the stream of blocks, the first error and the counts.
class Pass {
 public:
  Pass(const PipelineArgs& args, std::vector<NumaNode> devices, std::span<const NumaNode> lanes)
      : args_(args),
        blocks_(args.weights.plan(), args.weights.placement()),
        router_([this] { return NextInFiles(); }, std::move(devices), lanes) {}

  // As Lane::NextBlock.
  std::optional<Block> Next(NumaNode node, Track& track, bool may_wait) {
    StreamWindow* const window = args_.weights.window();
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      if (args_.stop.stop_requested())
        status_.Update(absl::CancelledError("the load was cancelled"));
      if (!status_.ok()) return std::nullopt;
      if (window == nullptr) return router_.Next(node);
      const uint32_t provided = window->provided();
      blocks_.LimitTo(provided);
      std::optional<Block> block = router_.Next(node);
      lock.unlock();
      if (block.has_value()) window->Place(*block);
      if (block.has_value() || !may_wait) return block;
      const ScopedSpan scoped_span(track, kAwaitConsumerActivity);
      if (!window->AwaitMore(provided, ended_.get_token()) && !ended_.stop_requested())
        return block;
    }
  }

  void EndLane(const absl::Status& status, const PassCounts& counts) {
    const std::scoped_lock lock(mutex_);
    if (status_.ok() && !status.ok() && args_.on_error != nullptr) args_.on_error(status);
    status_.Update(status);
    if (!status.ok()) ended_.request_stop();
    counts_.reads += counts.reads;
    counts_.in_place += counts.in_place;
    counts_.overflowed.insert(counts.overflowed.begin(), counts.overflowed.end());
  }

  // Stops on an error or a cancel.
  std::stop_token ended() const { return ended_.get_token(); }

  // Once all lanes have ended.
  absl::StatusOr<PassCounts> Result() const {
    WL_RETURN_IF_ERROR(status_);
    return counts_;
  }

 private:
  std::optional<Block> NextInFiles() {
    std::optional<Block> block = blocks_.Next();
    if (!block.has_value()) return block;
    if (OrderedPass* pass = args_.PassOf(*block)) pass->Expect(block->range);
    return block;
  }

  const PipelineArgs& args_;
  std::mutex mutex_;
  BlockStream blocks_;
  BlockRouter router_;
  absl::Status status_;
  PassCounts counts_;
  // Wakes the lanes that wait for a stream's consumer or for each other, on an error or a cancel.
  std::stop_source ended_;
  std::stop_callback<std::function<void()>> on_stop_{args_.stop, [this] { ended_.request_stop(); }};
};

}  // namespace

absl::StatusOr<PassCounts> RunPipeline(const PipelineArgs& args) {
  const HostPlan& plan = args.weights.plan();
  const Staging& staging = plan.staging();
  if (staging.slots == 0) return PassCounts{};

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
    Lane lane(
        args, track, *ring, {slots_before(i), slots_before(i + 1)},
        [&](bool may_wait) { return pass.Next(nodes[i], track, may_wait); }, pass.ended());
    const absl::Status status = lane.Run();
    pass.EndLane(status, lane.TakeCounts());
    return absl::OkStatus();
  }));

  WL_ASSIGN_OR_RETURN(PassCounts counts, pass.Result());
  if (args.weights.window() != nullptr) return counts;  // Each block has been checked.
  for (const uint32_t file : plan.files()) WL_RETURN_IF_ERROR(args.files[file]->CheckUnchanged());
  for (const uint32_t target : counts.overflowed) {
    WL_RETURN_IF_ERROR(plan.plan().AcceptOverflow(target));
  }
  return counts;
}

}  // namespace weightlift
