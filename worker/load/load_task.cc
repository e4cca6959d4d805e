// The commands that a load task takes, and the state that it reports.
#include "worker/load/load_task.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "base/no_thread.h"
#include "base/text.h"
#include "loader/plan/spec.h"
#include "worker/exchange/exchange.h"
#include "worker/resident/catalog.h"

namespace weightlift {

using internal::Command;
using internal::WorkerMessage;

LoadTask::LoadTask(Context context, uint64_t load, internal::LoadRecord record,
                   absl::Status refusal)
    : host_(context.host),
      io_(std::move(context.io)),
      catalog_(context.catalog),
      load_(load),
      changed_(std::move(context.changed)),
      resident_model_(std::make_shared<ResidentModel>(host_, record, context.timeouts, changed_)),
      record_(std::move(record)) {
  if (record_.request().spec().trace()) {
    progress_.recorder->KeepSpans(MaxSpansFor(record_.workers_size()));
  }
  if (refusal.ok()) {
    try {
      thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
      catalog_.Add(load_, resident_model_);
      return;
    } catch (const std::system_error& error) {
      refusal = NoThread(error);
    }
  }
  error_ = std::move(refusal);
  phase_ = internal::LoadTaskState::FAILED;
}

LoadTask::~LoadTask() {
  Abandon();
  catalog_.Remove(load_);
}

void LoadTask::Abandon() {
  resident_model_->Abandon();
  thread_.request_stop();
}

internal::LoadRecord LoadTask::record() const {
  const std::scoped_lock lock(mutex_);
  return record_;
}

size_t LoadTask::hosts() const {
  const std::scoped_lock lock(mutex_);
  return record_.workers_size();
}

void LoadTask::Handle(std::shared_ptr<const Command> command) {
  {
    const std::scoped_lock lock(mutex_);
    switch (command->action_case()) {
      case Command::kScan:
        wanted_.insert(WorkerMessage::kScanned);
        scan_ = std::move(command);
        break;
      case Command::kPrepare:
        wanted_.insert(WorkerMessage::kPrepared);
        if (phase_ > internal::LoadTaskState::SCANNED) break;
        record_ = command->prepare().record();
        record_.set_id(load_);
        prepare_ = std::move(command);
        break;
      case Command::kHash:
        hash_ = std::move(command);
        break;
      case Command::kStage:
        wanted_.insert(WorkerMessage::kStaged);
        if (phase_ <= internal::LoadTaskState::PREPARED) stage_ = std::move(command);
        break;
      case Command::kPeers:
        if (exchange_ != nullptr) exchange_->Follow(command->peers());
        break;
      case Command::kOrders:
        if (exchange_ != nullptr) exchange_->Follow(command->orders());
        break;
      case Command::kCommit:
        if (phase_ != internal::LoadTaskState::STAGED) break;
        phase_ = internal::LoadTaskState::COMMITTED;
        if (const auto& workers = command->commit().workers(); !workers.empty()) {
          *record_.mutable_workers() = workers;
        }
        record_.set_overflowed(command->commit().overflowed());
        resident_model_->Commit(record_);
        catalog_.NoteCommit();
        break;
      case Command::kDrop:
        phase_ = internal::LoadTaskState::DROPPING;
        gone_ = gone_ || !thread_.joinable();
        resident_model_->Drop();
        break;
      default:
        break;
    }
    if (phase_ < internal::LoadTaskState::DROPPING) return commanded_.notify_all();
  }
  thread_.request_stop();
}

std::optional<internal::LoadTaskState> LoadTask::State() const {
  const std::scoped_lock lock(mutex_);
  if (gone_) return std::nullopt;
  const ResidentModel::Usage usage = resident_model_->usage().value_or(
      ResidentModel::Usage{.device_bytes = footprint_.device_bytes});
  internal::LoadTaskState state;
  state.set_load(load_);
  state.set_phase(usage.retired ? internal::LoadTaskState::RETIRED : phase_);
  absl::Status error = error_;
  if (exchange_ != nullptr && phase_ < internal::LoadTaskState::COMMITTED) {
    error.Update(exchange_->error());
    *state.mutable_exchange() = exchange_->State();
  }
  if (!error.ok()) *state.mutable_error() = ToError(error);
  state.set_done_bytes(progress_.bytes);
  state.set_steps(progress_.steps);
  state.mutable_device_bytes()->Assign(usage.device_bytes.begin(), usage.device_bytes.end());
  state.set_clients(usage.clients);
  state.set_dirty(usage.dirty);
  state.set_reload_error(Printable(usage.reload_error));
  return state;
}

Footprint LoadTask::Promised() const {
  const std::scoped_lock lock(mutex_);
  if (std::optional<ResidentModel::Usage> usage = resident_model_->usage())
    return std::move(usage->promised);
  if (phase_ != internal::LoadTaskState::READING || footprint_.total_bytes == 0) return {};
  const double done =
      static_cast<double>(progress_.bytes) / static_cast<double>(footprint_.total_bytes);
  const auto untouched = [&](uint64_t bytes) {
    return static_cast<uint64_t>(static_cast<double>(bytes) * std::max(0.0, 1 - done));
  };
  Footprint promised{.staging_bytes = untouched(footprint_.staging_bytes)};
  for (size_t i = 0; i < footprint_.device_bytes.size(); ++i) {
    const uint64_t weights = footprint_.lazy ? footprint_.device_bytes[i] : 0;
    promised.device_bytes.push_back(untouched(weights + footprint_.scratch_bytes[i]));
  }
  return promised;
}

std::vector<internal::WorkerMessage> LoadTask::TakeAnswers() {
  const std::scoped_lock lock(mutex_);
  std::vector<WorkerMessage> due;
  for (const auto& [kind, answer] : answers_) {
    if (wanted_.erase(kind) > 0) due.push_back(answer);
  }
  return due;
}

v1::Timeline LoadTask::Trace() const {
  const std::scoped_lock lock(mutex_);
  if (exchange_ != nullptr) exchange_->EndSpans();
  v1::Timeline timeline;
  progress_.recorder->Export(timeline);
  return timeline;
}

}  // namespace weightlift
