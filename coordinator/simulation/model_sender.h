#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "coordinator/simulation/model_world.h"

namespace weightlift {

// A simulated sender, host or source peer, that follows Peers and Orders as exchange.proto says.
class ModelSender {
 public:
  // How fast a sender reads.
  struct Pace {
    // Reads that it starts in each turn, and that take one turn.
    double blocks = 2;
    // No read comes back.
    bool hung = false;
  };

  ModelSender(ModelWorld& world, const ModelRoutes& routes, uint64_t load)
      : world_(&world), routes_(&routes), load_(load) {}

  // Takes `peers` and `orders`, and ignores other commands.
  void Handle(const internal::Command& command);
  // Calls `read` for each block that it starts and that somebody wants. Returns whether it made
  // progress.
  bool Work(const std::string& worker, Pace pace, absl::FunctionRef<void(const ModelChunk&)> read);
  void Report(internal::ExchangeState& state) const;

  const ModelRoutes& routes() const { return *routes_; }
  uint64_t survey() const { return orders_.survey(); }

 private:
  // A block that has been started and not yet delivered to all.
  struct Read {
    uint64_t task = 0;
    ModelChunk chunk;
    // The hosts that have yet to get it.
    std::vector<uint32_t> hosts;
  };

  // The first of the task's blocks that has not been started, or its end.
  uint64_t NextOf(const internal::Task& task) const;
  bool Deliver(const std::string& worker);

  ModelWorld* world_;
  const ModelRoutes* routes_;
  uint64_t load_;
  internal::Peers peers_;
  internal::Orders orders_;
  std::map<uint64_t, uint64_t> started_;  // By task, also those that it no longer has.
  std::deque<Read> reads_;
  bool reads_are_back_ = false;
  double credit_ = 0;
  uint64_t sent_ = 0;
};

}  // namespace weightlift
