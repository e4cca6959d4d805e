#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "coordinator/coordinator.h"
#include "coordinator/metrics_sampler.h"
#include "coordinator/server/worker_links.h"

namespace weightlift {

// The service's Coordinator, for many threads: it adds the lock, the clock and the workers' links.
class CoordinatorRuntime : private WorkerLinks::Listener {
 public:
  using Log = std::function<void(std::string_view)>;

  // The monitor, if there is one, outlives the runtime.
  CoordinatorRuntime(Timeouts timeouts, Log log, Monitor* monitor = nullptr);

  WorkerLinks& links() { return links_; }

  // Calls `action` under the lock, and sends whatever follows from it.
  void Act(absl::FunctionRef<void(Coordinator&, absl::Time now)> action);

  // Calls `step` under the lock, soon and after each change, until it returns false. The first call
  // waits until the workers of an earlier coordinator have had time to come back, so that no client
  // is told that their models are gone.
  using Step = std::function<bool(Coordinator&, absl::Time now)>;
  void Follow(Step step);

  // Calls `look` under the lock, now and after each change, until it returns true or the time is
  // up.
  bool Await(absl::Duration timeout, absl::FunctionRef<bool(const Coordinator&)> look);

 private:
  absl::Status OnConnect(internal::WorkerMessage first) override;
  void OnMessage(const std::string& worker, internal::WorkerMessage message) override;
  void OnDisconnect(const std::string& worker) override;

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
  WorkerLinks links_{mutex_, *this};
  std::map<uint64_t, v1::Model::State> logged_;
  std::vector<Step> steps_;
  size_t steps_taken_ = 0;  // How many of them, from the first on, have been called before.
  bool news_ = false;
  std::condition_variable_any has_news_;
  std::condition_variable advanced_;
  std::jthread thread_;  // Last: it uses all of the above.
};

}  // namespace weightlift
