#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "loader/pipeline/progress.h"
#include "weightlift/internal/control.pb.h"
#include "worker/load/host_shards.h"
#include "worker/resident/resident_model.h"

namespace weightlift {

class Catalog;

// A worker's share of one load. A thread of its own takes it through the phases of
// internal::LoadTaskState as the coordinator's commands allow. Thread-safe.
class LoadTask {
 public:
  // What a load task needs from its worker.
  struct Context {
    const Host& host;
    LoadIo io;
    // The task's resident model is listed here for as long as the task exists.
    Catalog& catalog;
    AttachTimeouts timeouts;
    // Called from any thread when there is something new to report.
    std::function<void()> changed;
  };

  // Unless `refusal` is OK, the task has failed with it from the start.
  LoadTask(Context context, uint64_t load, internal::LoadRecord record, absl::Status refusal);
  // Frees everything, whoever is attached, and so waits for the reads in flight.
  ~LoadTask();

  // Starts the teardown that the destructor waits for.
  void Abandon();

  // The load's record, as the coordinator last sent it.
  internal::LoadRecord record() const;
  size_t hosts() const;

  // A command that comes again, early or late does no harm.
  void Handle(std::shared_ptr<const internal::Command> command);

  // Nothing once it has been dropped and has freed everything.
  std::optional<internal::LoadTaskState> State() const;

  // A timeline of what it has done so far.
  v1::Timeline Trace() const;

  // Memory that it has been given and has yet to touch.
  Footprint Promised() const;

  // The answers that are ready and were asked for since the last call.
  std::vector<internal::WorkerMessage> TakeAnswers();

 private:
  using Phase = internal::LoadTaskState::Phase;

  // On the task's thread, in load_task_steps.cc.
  void Run(const std::stop_token& stop);
  absl::Status Load(const std::stop_token& stop);
  absl::Status Scan(const internal::LoadRecord& record);
  absl::Status Prepare(const internal::Command::Prepare& prepare, const std::stop_token& stop);
  absl::Status HashFiles(const internal::Command::Hash& hash, const std::stop_token& stop);
  absl::Status Stage(const internal::Command::Stage& stage, const std::stop_token& stop);
  void SetExchange(std::unique_ptr<Exchange> exchange);
  absl::Status Await(const std::stop_token& stop, const std::function<bool()>& condition);
  void Enter(Phase phase, std::optional<internal::WorkerMessage> answer = std::nullopt);

  const Host& host_;
  const LoadIo io_;
  Catalog& catalog_;
  const uint64_t load_;
  const std::function<void()> changed_;
  const std::shared_ptr<ResidentModel> resident_model_;
  Progress progress_;

  // Only for the task's thread.
  std::shared_ptr<const ScannedCheckpoint> scanned_;  // From its own scan until it prepares.
  std::unique_ptr<HostShards> host_shards_;           // Until the resident model adopts them.
  std::vector<Hold> exclusive_locks_;                 // On the versions that this one replaces.

  mutable std::mutex mutex_;
  std::condition_variable_any commanded_;
  std::shared_ptr<const internal::Command> scan_;
  std::shared_ptr<const internal::Command> prepare_;
  std::shared_ptr<const internal::Command> hash_;
  std::shared_ptr<const internal::Command> stage_;
  internal::LoadRecord record_;
  std::unique_ptr<Exchange> exchange_;  // Only the task's thread changes it.
  Phase phase_ = internal::LoadTaskState::SCANNING;
  absl::Status error_;
  Footprint footprint_;
  bool gone_ = false;
  std::map<internal::WorkerMessage::BodyCase, internal::WorkerMessage> answers_;
  std::set<internal::WorkerMessage::BodyCase> wanted_;

  std::jthread thread_;  // Last: it uses all of the above.
};

}  // namespace weightlift
