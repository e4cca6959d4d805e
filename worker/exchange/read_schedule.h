#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "loader/plan/exchange_plan.h"
#include "weightlift/internal/exchange.pb.h"

namespace weightlift {

// The read of one block, as part of a task from the coordinator.
struct ReadTask {
  uint64_t task = 0;
  uint32_t source_id = 0;
  uint64_t block = 0;
  std::optional<uint32_t> only_for;
  // Unless orders change, the blocks up to this one follow in turn.
  uint64_t run_end = 0;
};

// A sender's tasks, and how far each has come. Not thread-safe.
class ReadSchedule {
 public:
  // INVALID_ARGUMENT, with no change, for blocks, sources or hosts that the plan does not have.
  absl::Status Follow(const internal::Orders& orders, const ExchangePlan& plan);

  bool HasNext() const;
  // Starts the next block. Only if HasNext.
  ReadTask Start();
  // Returns whether that was the last block of its task.
  bool Finish(const ReadTask& read_task);

  // Fills in the orders' version and the tasks' progress.
  void Report(internal::ExchangeState& state) const;

 private:
  // One task, and its progress.
  struct Entry {
    // Its block is the next to start.
    ReadTask next;
    // The runs that are not wholly started, the last first.
    std::vector<Range> runs;
    uint64_t end = 0;
    // One past the last block started. The end may since have been cut to before that.
    uint64_t reach = 0;
    std::set<uint64_t> unfinished;

    // Moves `next` into a run, or to the end.
    void Settle();
    uint64_t done() const;
  };

  uint64_t version_ = 0;
  std::vector<Entry> entries_;
};

}  // namespace weightlift
