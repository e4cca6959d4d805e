// One thread's share of the pipeline.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "loader/pipeline/pipeline.h"
#include "loader/pipeline/scatter_list.h"
#include "loader/pipeline/staging_ring.h"

namespace weightlift {

// One thread's read-and-copy loop. It takes blocks from the pass that all lanes share, and sees
// each through a staging slot of its own: free, being read, being copied from, free again. Lanes
// share nothing else. One waits for another only where a file is hashed on the way, and then for an
// earlier block, with no read of its own in flight.
class Lane {
 public:
  // Empty at the end of the pass, and from the moment that the load is to stop. Without `may_wait`,
  // it is also empty while a stream has no memory for the next tensor.
  using NextBlock = std::function<std::optional<Block>(bool may_wait)>;

  // `own_slots` are the slots of `ring` that it may use. `ended` stops when any lane has failed.
  // All arguments outlive the lane.
  Lane(const PipelineArgs& args, Track& track, StagingRing& ring, Range own_slots,
       NextBlock next_block, std::stop_token ended);

  // Returns when all the blocks that it took are on their devices, or at the first error.
  // Destruction then waits for whatever is still in flight.
  absl::Status Run();

  PassCounts TakeCounts();

 private:
  // A staging slot, and the state of the block that is in it.
  struct Slot {
    size_t in_ring = 0;
    ScatterList scatter_list;
    // For a slice, what a stream hears of in its place: no puts, or after the last slice all of
    // them. So a file is checked for changes once a block.
    std::optional<Block> completes;
    std::chrono::steady_clock::time_point submitted;
    // It has been offered the block, and has not been seen to take it.
    OrderedPass* pass = nullptr;
    // By device: the copies from it are done when these are.
    std::vector<std::optional<CopyQueue::Ticket>> tickets;
  };

  // Requires a free slot.
  absl::Status Start(Block block);
  absl::Status StartRead(Block block, Route route, std::optional<Block> completes = {});
  absl::Status FinishRead();
  absl::Status StartCopies(int slot);
  // Frees the slots whose copies are done. With `wait`, at least one.
  absl::Status FreeSlots(bool wait);
  absl::StatusOr<bool> IsCopied(Slot& slot, bool wait);
  // Collects the overflows that the devices have seen, once all copies are done. Returns whether
  // there were any.
  absl::StatusOr<bool> CollectOverflows();
  // Tells a stream of the blocks in the first `count` of `copying_`, whose copies are done.
  absl::Status Deliver(size_t count, bool casts, StreamWindow& window);

  const PipelineArgs& args_;
  Track& track_;
  StagingRing& ring_;
  NextBlock next_block_;
  const std::stop_token ended_;
  std::vector<Address> regions_;
  std::vector<Slot> slots_;
  std::vector<int> free_;    // A stack, so that the slot reused is still in the CPU's cache.
  std::deque<int> copying_;  // Oldest first.
  // How many reads may be in flight. It opens up while they are quick. On slow storage it stays
  // small, so that blocks keep arriving one by one and a cancel has little to wait for.
  int depth_ = 2;
  PassCounts counts_;
  // These come last, since what is in flight refers to the slots.
  BlockReader reader_;
  std::vector<std::unique_ptr<CopyQueue>> copies_;
};

}  // namespace weightlift
