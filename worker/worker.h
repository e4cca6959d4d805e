#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "weightlift/internal/control.pb.h"
#include "worker/load/host_shards.h"
#include "worker/resident/history_log.h"
#include "worker/resident/resident_model.h"

namespace weightlift {

class Catalog;
class PeerTransfer;
class LoadTask;

// One host of a job: it obeys the coordinator and reports to it. It knows no transport; an adapter
// hands it commands and sends what it collects. Its calls are for one thread, and none waits
// for storage, for a program, or for memory to be freed.
class Worker {
 public:
  // A worker's resources, identity and limits.
  struct Options {
    Host host;
    // For messages: "rank 2 on node7".
    std::string label;
    std::optional<uint32_t> host_index;
    // The bytes of weights that each device may hold.
    std::optional<uint64_t> memory_limit;
    // Called from any thread when Collect has something new. It must neither call the worker nor
    // wait for a thread that does.
    std::function<void()> wake;
    AttachTimeouts timeouts;
    // How long a measurement of free memory stands. It takes many system calls, and a worker that
    // only ever has one load need not repeat them at each step of it.
    absl::Duration pools_lifetime;
  };

  explicit Worker(Options options);
  // Stops and frees every load task, and so waits for the reads in flight. Attached programs are
  // not waited for, and keep their mappings.
  ~Worker();

  // A load that the command starts has the source and the destination of `io`.
  void Handle(std::shared_ptr<const internal::Command> command, const LoadIo& io);

  // What is due for the coordinator. Call it when woken, after Handle, and every kPollInterval.
  std::vector<internal::WorkerMessage> Collect(absl::Time now);
  static constexpr absl::Duration kPollInterval = absl::Milliseconds(100);

  // From now on its state says so, and a new load fails with UNAVAILABLE.
  void Drain();

  // Whether a load task is on its way to being committed, or a peer transfer is running.
  bool IsBusy() const;

  // Makes a state due, with the names' histories. Whatever Collect returns starts with a state.
  void Reconnected();

  // As HistoryLog::KeepIn. Before the first connection to a coordinator.
  absl::Status KeepHistoryIn(const std::string& path) { return history_.KeepIn(path); }

  // What a ShareServer hands out.
  std::shared_ptr<const Catalog> catalog() const { return catalog_; }

 private:
  std::unique_ptr<LoadTask> NewLoadTask(const internal::Command& command, const LoadIo& io);
  void HandlePeerTransfer(const std::shared_ptr<const internal::Command>& command);
  std::function<void()> OnChange();
  internal::WorkerState State(absl::Time now);
  Footprint Promised() const;

  const Options options_;
  const uint64_t incarnation_;
  const std::shared_ptr<Catalog> catalog_;
  HistoryLog history_;
  bool history_due_ = true;
  bool draining_ = false;
  uint64_t sequence_ = 0;
  internal::WorkerState pools_;  // With only the devices and the pools, as last measured.
  absl::Time pools_expiry_ = absl::InfinitePast();
  absl::Time next_state_ = absl::InfinitePast();
  std::atomic<bool> changed_ = false;
  std::vector<internal::WorkerMessage> outbox_;
  std::map<uint64_t, std::unique_ptr<LoadTask>> load_tasks_;
  std::map<uint64_t, std::unique_ptr<PeerTransfer>>
      peer_transfers_;  // By the load that they send to.
};

}  // namespace weightlift
