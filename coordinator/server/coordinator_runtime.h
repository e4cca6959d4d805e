#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "coordinator/coordinator.h"
#include "coordinator/server/metrics_sampler.h"

namespace weightlift {

// A Coordinator for many threads: it adds the lock, the clock and a queue for each worker.
class CoordinatorRuntime {
 public:
  using Log = std::function<void(std::string_view)>;

  // A command in a worker's queue.
  struct Dispatch {
    std::shared_ptr<const internal::Command> command;
    // Serialized once for all workers that get the command.
    std::shared_ptr<const std::string> encoded;
  };

  // One connection of a worker.
  struct Link {
    std::string worker;
    uint64_t incarnation = 0;
    bool closed = false;
    std::deque<Dispatch> commands;
    std::condition_variable changed;

    void Close() {
      closed = true;
      changed.notify_all();
    }
  };

  // The monitor, if there is one, outlives the runtime.
  CoordinatorRuntime(Timeouts timeouts, Log log, Monitor* monitor = nullptr);

  // Closes any earlier link of the same process. ALREADY_EXISTS if another process has its id.
  absl::StatusOr<std::shared_ptr<Link>> Connect(internal::WorkerMessage first);
  void Receive(const Link& link, internal::WorkerMessage message);
  // Waits for the link's next command, and returns it encoded. Null once the link is closed.
  std::shared_ptr<const std::string> NextCommand(Link& link);
  void Close(Link& link);
  // Closes the link of a process that is known to have been replaced, if it still has one.
  void Evict(const std::string& worker);
  // For shutting down. The coordinator is not told, so results still on their way stand.
  void CloseAll();

  // Calls `action` under the lock, and sends whatever follows from it.
  void Act(absl::FunctionRef<void(Coordinator&, absl::Time now)> action);

  void Look(absl::FunctionRef<void(const Coordinator&)> look);

  // Calls `look` under the lock, now and after each change, until it returns true or the time is
  // up.
  bool Await(absl::Duration timeout, absl::FunctionRef<bool(const Coordinator&)> look);

  // Returns once the workers of an earlier coordinator have had time to come back, so that no
  // client is told that their models are gone.
  void AwaitReturningWorkers() const;

 private:
  void Run(const std::stop_token& stop);
  // Leaves the next Advance to the runtime's thread, so that a burst from many workers costs only
  // one.
  void NoteNews();
  void Advance();
  void LogOfWorker(std::string_view worker, std::string_view event) const;
  void LogChanges();

  const Log log_;
  Monitor* const monitor_;
  const absl::Time started_;
  std::mutex mutex_;
  Coordinator coordinator_;
  std::optional<MetricsSampler> sampler_;
  std::map<std::string, std::shared_ptr<Link>> links_;
  std::map<uint64_t, v1::Model::State> logged_;
  bool news_ = false;
  std::condition_variable_any has_news_;
  std::condition_variable advanced_;
  std::jthread thread_;  // Last: it uses all of the above.
};

}  // namespace weightlift
