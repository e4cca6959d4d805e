#include "worker/exchange/resident_source.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "loader/pipeline/planes.h"
#include "worker/exchange/rebuilder.h"

namespace weightlift {
namespace {

// A reader that rebuilds a block by reversing the puts that once took it to the devices.
class ResidentReader final : public BlockFetcher {
 public:
  explicit ResidentReader(const SourcePeer& source_peer)
      : source_peer_(source_peer), weights_(*source_peer.weights), rebuilder_(weights_.devices()) {}

  absl::StatusOr<uint64_t> Prepare(const ExchangePlan& plan, const ReadTask& read_task,
                                   std::span<const BlockCopy> /*block_copies*/) override {
    if (!std::ranges::binary_search(plan.source_map().HoldersOf(read_task.source_id),
                                    source_peer_.host)) {
      return absl::InvalidArgumentError("it was asked for weights that it does not hold");
    }
    puts_.clear();
    Range block = plan.RangeOf(read_task.block);
    if (plan.plan().straddles()) block.end += FloatBytes(Float::kF32);
    for (const Plan::Source& wanted : plan.SourcesIn(read_task.block)) {
      const auto place = [](const Plan::Source& at) { return std::pair(at.file, at.offset); };
      for (const Plan::Source& held :
           std::ranges::equal_range(weights_.plan().plan().sources(), place(wanted), {}, place)) {
        const Cast cast = weights_.plan().plan().CastOf(held.target);
        if (CanRebuild(cast, plan.plan().CastOf(wanted.target))) AddPuts(held, block);
      }
    }
    uint64_t bytes = 0;
    for (const Put& put : puts_) bytes += put.copy.ResultBytes();
    return bytes;
  }

  bool is_at_hand() const override { return weights_.plan().kind() == DeviceKind::kCpu; }

  absl::Status Read(std::span<std::byte> slot) override {
    return source_peer_.read([&](std::span<const Address> regions) {
      absl::Status status = StartCopies(slot, regions);
      status.Update(rebuilder_.Finish());  // The regions may be freed once this returns.
      return status;
    });
  }

 private:
  void AddPuts(const Plan::Source& source, Range block) {
    absl::flat_hash_set<uint64_t> seen;  // Devices with the same shard need only one of them.
    for (Put put : weights_.plan().PutsOf(source)) {
      if (!seen.insert(put.copy.from).second) continue;
      put.copy.from += source.offset;
      put.copy.to += weights_.placement().Offset(source.target, put.device);
      Clip(put.copy, block, [&](StridedCopy part) {
        part.from -= block.begin;
        puts_.push_back({put.device, std::move(part)});
      });
    }
  }

  absl::Status StartCopies(std::span<std::byte> slot, std::span<const Address> regions) {
    for (const auto& [device, copy, target, view] : puts_) {
      WL_RETURN_IF_ERROR(ForEachPlaneOf(
          copy, &slot[copy.from], regions[device] + copy.to, [&](const Plane& plane) {
            return rebuilder_.Start(device, plane, &slot[plane.from - slot.data()]);
          }));
    }
    return absl::OkStatus();
  }

  const SourcePeer& source_peer_;
  const Weights& weights_;
  std::vector<Put> puts_;  // From the start of the block.
  Rebuilder rebuilder_;
};

// The BlockSource of a source peer.
class ResidentSource final : public BlockSource {
 public:
  explicit ResidentSource(SourcePeer source_peer) : source_peer_(std::move(source_peer)) {}

  bool may_hang() const override { return false; }
  const Activity& activity() const override {
    static constexpr Activity kFromHost{"read resident", Cost::kCpu};
    static constexpr Activity kFromDevice{"read resident", Cost::kDeviceCopy};
    return source_peer_.weights->plan().kind() == DeviceKind::kCpu ? kFromHost : kFromDevice;
  }
  std::unique_ptr<BlockFetcher> NewFetcher(const std::stop_token& /*stop*/) override {
    return std::make_unique<ResidentReader>(source_peer_);
  }
  void Count(internal::ExchangeState& /*state*/) const override {}

 private:
  const SourcePeer source_peer_;
};

}  // namespace

std::shared_ptr<BlockSource> NewResidentSource(SourcePeer source_peer) {
  return std::make_shared<ResidentSource>(std::move(source_peer));
}

}  // namespace weightlift
