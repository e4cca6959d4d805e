// What a part's own thread does.
#include <malloc.h>

#include <algorithm>
#include <new>
#include <utility>

#include "loader/base/status.h"
#include "loader/base/text.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/checkpoint/scan.h"
#include "loader/pipeline/digest.h"
#include "worker/catalog.h"
#include "worker/part.h"

namespace weightlift {

using internal::Command;

void Part::Run(const std::stop_token& stop) {
  absl::Status status;
  try {
    status = Load(stop);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the worker is out of memory");
  }
  if (!status.ok()) {
    holding_.reset();
    bars_.clear();
    residence_->Drop();
    {
      const std::scoped_lock lock(mutex_);
      if (!stop.stop_requested()) error_ = std::move(status);
      footprint_ = {};
    }
    Enter(internal::Part::FAILED);
  }
  Await(stop, [] { return false; }).IgnoreError();
  bars_.clear();
  residence_->Release();
  // Each part has a new thread, and so its plan would linger in yet another of malloc's arenas.
  malloc_trim(0);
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
  WL_RETURN_IF_ERROR(Prepare(command->prepare(), stop));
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
  scanned.set_load(load_);
  scanned.set_manifest(EncodeManifest(found.manifest));
  for (const std::string& warning : found.warnings) scanned.add_warnings(Printable(warning));
  Enter(internal::Part::SCANNED, std::move(answer));
  return absl::OkStatus();
}

absl::Status Part::Prepare(const Command::Prepare& prepare, const std::stop_token& stop) {
  WL_ASSIGN_OR_RETURN(holding_, Holding::Prepare(host_, record_, prepare, progress_));
  const std::vector<uint64_t> replaces(prepare.replaces().begin(), prepare.replaces().end());
  if (std::ranges::count(replaces, load_) > 0) {
    return absl::InvalidArgumentError("a load cannot replace itself");
  }
  // Last, so that a bad checkpoint keeps nobody from the old version.
  WL_ASSIGN_OR_RETURN(bars_, catalog_.Bar(replaces, stop));
  return absl::OkStatus();
}

absl::Status Part::Stage(const std::stop_token& stop) {
  malloc_trim(0);  // Scanning and planning have freed far more than they keep.
  WL_ASSIGN_OR_RETURN(Footprint footprint, holding_->Allocate(stop));
  {
    const std::scoped_lock lock(mutex_);
    footprint_ = std::move(footprint);
  }
  Enter(internal::Part::READING);
  internal::WorkerMessage answer;
  internal::WorkerMessage::Staged& staged = *answer.mutable_staged();
  staged.set_load(load_);
  const auto tell_early = [&](const absl::Status& error) {
    {
      const std::scoped_lock lock(mutex_);
      error_ = error;
    }
    changed_();
  };
  WL_ASSIGN_OR_RETURN(*staged.mutable_report(), holding_->Fill(stop, tell_early));
  if (record_.request().spec().digest()) {
    Enter(internal::Part::DIGESTING);
    WL_ASSIGN_OR_RETURN(*staged.mutable_digests(),
                        DigestShards(holding_->weights(), progress_, stop));
  }
  residence_->Adopt(std::move(holding_));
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
