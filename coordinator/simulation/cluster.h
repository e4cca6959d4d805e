#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "coordinator/coordinator.h"
#include "coordinator/simulation/model_worker.h"

namespace weightlift {

// The real Coordinator and some ModelWorkers, on a simulated clock and network. A seed fixes all
// that happens.
class SimulatedCluster {
 public:
  // The network's faults, as probabilities for each message.
  struct NetworkFaults {
    double loss = 0;
    double duplication = 0;
    absl::Duration longest_delay;
    // The chance of loss for a block on its way to another worker.
    double block_loss = 0;
  };

  // A model worker, its connection, and the faults that it has now.
  struct Host {
    ModelWorker worker;
    bool connected = false;
    // It still sends its state, but does no work.
    bool stuck = false;
    // It stays connected, and does and says nothing.
    bool paused = false;
    // Every block that another worker sends it is lost.
    bool cut_off = false;
    // Counts its connections. What was sent on an earlier one is never delivered.
    uint64_t connection = 0;
    absl::Time next_state = absl::InfinitePast();
  };

  static constexpr Timeouts kTimeouts = {.stall = absl::Seconds(10),
                                         .retry = absl::Milliseconds(500)};
  static constexpr absl::Duration kTick = absl::Milliseconds(100);

  // The workers are w0, w1 and so on, and connected.
  SimulatedCluster(uint64_t seed, int workers, uint64_t capacity);
  SimulatedCluster(const SimulatedCluster&) = delete;
  SimulatedCluster& operator=(const SimulatedCluster&) = delete;

  // Delivers what is due, lets workers work, and advances the coordinator and the clock.
  void Tick();
  void Run(absl::Duration duration);

  void Connect(int host);
  void Disconnect(int host);
  // Both leave it to the caller to connect again.
  void RestartWorker(int host);
  void RestartCoordinator();

  bool Chance(double chance) { return static_cast<double>(random_() % 10000) < chance * 10000; }
  uint64_t Below(uint64_t limit) { return random_() % limit; }

  Coordinator& coordinator() { return *coordinator_; }
  std::vector<Host>& hosts() { return hosts_; }
  absl::Time now() const { return now_; }

  NetworkFaults network_faults;
  // The chance that a worker works in a tick.
  double diligence = 0.5;
  // Sees each command before the worker does. It may change it. It is lost if this returns false.
  std::function<bool(const ModelWorker&, internal::Command&)> on_command;
  ModelWorld world;

 private:
  void Post(int host, const std::function<void()>& deliver);
  bool Carry(const std::string& from, const std::string& address, const ModelChunk& chunk);

  std::mt19937_64 random_;
  absl::Time now_ = absl::FromUnixSeconds(1'000'000);
  std::vector<Host> hosts_;
  std::unique_ptr<Coordinator> coordinator_;
  std::multimap<absl::Time, std::function<void()>> in_flight_;
};

}  // namespace weightlift
