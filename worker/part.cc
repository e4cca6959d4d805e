#include "worker/part.h"

#include <numeric>
#include <utility>

#include "loader/base/status.h"
#include "loader/base/text.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/checkpoint/scan.h"
#include "loader/pipeline/digest.h"
#include "loader/plan/spec.h"

namespace weightlift {

using internal::Command;

Part::Part(const Host& host, internal::LoadRecord record, std::function<void()> changed)
    : host_(host),
      record_(std::move(record)),
      changed_(std::move(changed)),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void Part::Handle(std::shared_ptr<const Command> command) {
  {
    const std::scoped_lock lock(mutex_);
    switch (command->action_case()) {
      case Command::kScan:
        answer_wanted_ = answer_wanted_ || phase_ <= internal::Part::SCANNED;
        scan_ = std::move(command);
        break;
      case Command::kPrepare:
        if (phase_ <= internal::Part::SCANNED) prepare_ = std::move(command);
        break;
      case Command::kStage:
        may_stage_ = answer_wanted_ = true;
        break;
      case Command::kCommit:
        if (phase_ == internal::Part::STAGED) phase_ = internal::Part::COMMITTED;
        break;
      case Command::kDrop:
        phase_ = std::max(phase_, internal::Part::DROPPING);
        break;
      default:
        break;
    }
    if (phase_ < internal::Part::DROPPING) return commanded_.notify_all();
  }
  thread_.request_stop();
}

std::optional<internal::Part> Part::State() const {
  const std::scoped_lock lock(mutex_);
  if (gone_) return std::nullopt;
  internal::Part state;
  state.set_load(record_.id());
  state.set_phase(phase_);
  if (!error_.ok()) *state.mutable_error() = ToError(error_);
  state.set_done_bytes(progress_.bytes);
  state.set_steps(progress_.steps);
  state.mutable_device_bytes()->Assign(footprint_.device_bytes.begin(),
                                       footprint_.device_bytes.end());
  return state;
}

uint64_t Part::PromisedHostBytes() const {
  const std::scoped_lock lock(mutex_);
  if (phase_ != internal::Part::READING || footprint_.storage_bytes == 0) return 0;
  uint64_t bytes = footprint_.staging_bytes;
  if (host_.devices.front()->info().kind == DeviceKind::kCpu) {
    bytes = std::reduce(footprint_.device_bytes.begin(), footprint_.device_bytes.end(), bytes);
  }
  const double done =
      static_cast<double>(progress_.bytes) / static_cast<double>(footprint_.storage_bytes);
  return static_cast<uint64_t>(static_cast<double>(bytes) * (1 - done));
}

std::vector<internal::WorkerMessage> Part::TakeAnswers() {
  const std::scoped_lock lock(mutex_);
  if (!answer_wanted_ || !answer_.has_value()) return {};
  answer_wanted_ = false;
  return {*answer_};
}

void Part::Run(const std::stop_token& stop) {
  if (absl::Status status = Load(stop); !status.ok()) {
    holding_.reset();
    {
      const std::scoped_lock lock(mutex_);
      error_ = std::move(status);
      footprint_ = {};
    }
    Enter(internal::Part::FAILED);
  }
  Await(stop, [] { return false; }).IgnoreError();
  holding_.reset();
  {
    const std::scoped_lock lock(mutex_);
    gone_ = true;
  }
  changed_();
}

absl::Status Part::Load(const std::stop_token& stop) {
  std::shared_ptr<const Command> command;
  WL_RETURN_IF_ERROR(
      Await(stop, [&] { return (command = prepare_ ? prepare_ : scan_) != nullptr; }));
  if (command->has_scan()) {
    WL_RETURN_IF_ERROR(Scan(command->scan()));
    WL_RETURN_IF_ERROR(Await(stop, [&] { return (command = prepare_) != nullptr; }));
  }
  Enter(internal::Part::PREPARING);
  WL_ASSIGN_OR_RETURN(holding_, Holding::Prepare(host_, command->prepare(), progress_));
  command.reset();
  Enter(internal::Part::PREPARED);
  WL_RETURN_IF_ERROR(Await(stop, [&] { return may_stage_; }));
  return Stage(stop);
}

absl::Status Part::Scan(const Command::Scan& scan) {
  const v1::LoadSpec& spec = record_.request().spec();
  WL_ASSIGN_OR_RETURN(const weightlift::Scan found,
                      ScanCheckpoint(*host_.storage, host_.CheckpointOf(record_),
                                     {.variant = spec.variant(),
                                      .allow_trailing_bytes = spec.allow_trailing_bytes(),
                                      .sample = scan.sample(),
                                      .on_progress = [&] { ++progress_.steps; }}));
  internal::WorkerMessage answer;
  internal::WorkerMessage::Scanned& scanned = *answer.mutable_scanned();
  scanned.set_load(record_.id());
  scanned.set_manifest(EncodeManifest(found.manifest));
  for (const std::string& warning : found.warnings) scanned.add_warnings(Printable(warning));
  Enter(internal::Part::SCANNED, std::move(answer));
  return absl::OkStatus();
}

absl::Status Part::Stage(const std::stop_token& stop) {
  WL_ASSIGN_OR_RETURN(Footprint footprint, holding_->Allocate());
  {
    const std::scoped_lock lock(mutex_);
    footprint_ = std::move(footprint);
  }
  Enter(internal::Part::READING);
  internal::WorkerMessage answer;
  internal::WorkerMessage::Staged& staged = *answer.mutable_staged();
  staged.set_load(record_.id());
  WL_ASSIGN_OR_RETURN(*staged.mutable_report(), holding_->Fill(stop));
  if (record_.request().spec().digest()) {
    Enter(internal::Part::DIGESTING);
    WL_ASSIGN_OR_RETURN(*staged.mutable_digests(),
                        DigestShards(holding_->weights(), progress_, stop));
  }
  Enter(internal::Part::STAGED, std::move(answer));
  return absl::OkStatus();
}

absl::Status Part::Await(const std::stop_token& stop, const std::function<bool()>& condition) {
  std::unique_lock lock(mutex_);
  commanded_.wait(lock, stop, condition);
  return stop.stop_requested() ? absl::CancelledError("the load was dropped") : absl::OkStatus();
}

void Part::Enter(Phase phase, std::optional<internal::WorkerMessage> answer) {
  {
    const std::scoped_lock lock(mutex_);
    phase_ = std::max(phase_, phase);
    answer_ = std::move(answer);
    // The command holds the whole manifest.
    if (phase_ > internal::Part::SCANNED) prepare_.reset();
  }
  changed_();
}

}  // namespace weightlift
