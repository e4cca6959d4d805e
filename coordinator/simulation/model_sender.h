#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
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
    // Messages that its link carries in each turn.
    double messages = 1e6;
  };

  // `host` is its rank, unless it is a source peer.
  ModelSender(ModelWorld& world, const ModelRoutes& routes, uint64_t load,
              const internal::Topology& topology, std::optional<uint32_t> host);

  // Takes `peers` and `orders`, and ignores other commands.
  void Handle(const internal::Command& command);
  // Calls `read` for each block that it starts and that somebody wants. Returns whether it made
  // progress.
  bool Work(const std::string& worker, Pace pace, absl::FunctionRef<void(const ModelChunk&)> read);
  // Takes a chunk that it has been sent, to pass it on.
  void Relay(const ModelChunk& chunk);
  void Report(internal::ExchangeState& state) const;

  const ModelRoutes& routes() const { return *routes_; }
  uint64_t survey() const { return orders_.survey(); }

 private:
  // A block that has been started and not yet delivered to all.
  struct Read {
    uint64_t task = 0;
    ModelChunk chunk;
    // Those that it has yet to take. A relayed chunk is routed when its turn comes.
    std::optional<std::vector<Hop>> hops;
  };

  // The first of the task's blocks that has not been started, or its end.
  uint64_t NextOf(const internal::Task& task) const;
  std::vector<Hop> HopsOf(const internal::Task& task, const ModelChunk& chunk);
  // Sends what it can from the front of `queue`. Returns how many chunks are done with.
  size_t Deliver(const std::string& worker, std::deque<Read>& queue);

  ModelWorld* world_;
  const ModelRoutes* routes_;
  uint64_t load_;
  std::optional<uint32_t> host_;
  std::shared_ptr<RelayRouter> router_;
  internal::Peers peers_;
  internal::Orders orders_;
  std::map<uint64_t, uint64_t> started_;  // By task, also those that it no longer has.
  std::deque<Read> reads_;
  bool reads_are_back_ = false;
  double credit_ = 0;
  uint64_t sent_ = 0;
  std::deque<Read> relays_;
  uint64_t relays_taken_ = 0;
  double link_credit_ = 0;
  internal::ExchangeState::Rates rates_;
};

}  // namespace weightlift
