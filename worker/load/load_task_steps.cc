// The steps that a load task's own thread runs.
#include <malloc.h>

#include <algorithm>
#include <new>
#include <numeric>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "loader/checkpoint/scan.h"
#include "loader/checkpoint/verify.h"
#include "loader/pipeline/digest.h"
#include "loader/plan/spec.h"
#include "loader/request/request.h"
#include "worker/exchange/exchange.h"
#include "worker/load/load_task.h"
#include "worker/resident/catalog.h"

namespace weightlift {

using internal::Command;

namespace {

// With fewer, a walk over the heap costs more than the memory that it frees is worth.
constexpr size_t kManyTensors = 4096;

// Shows a step in the trace. It is no part of the verdict, which is about moving the bytes.
[[nodiscard]] auto TraceStep(Progress& progress, std::string_view step) {
  return absl::Cleanup([&progress, step, begin = std::chrono::steady_clock::now()] {
    progress.recorder->Note(kMainTrack, step, begin, 0);
  });
}

// DATA_LOSS if a file that this host has scanned has changed since.
absl::Status CheckStillScanned(const Source& source, const internal::LoadRecord& record,
                               const Manifest& manifest) {
  std::vector<uint32_t> all(manifest.files().size());
  std::iota(all.begin(), all.end(), 0);
  const absl::Status status =
      OpenVerified(*source.storage, source.PathFor(record), manifest, all, {.scanned_here = true})
          .status();
  return absl::IsDataLoss(status) ? status : absl::OkStatus();
}

}  // namespace

void LoadTask::Run(const std::stop_token& stop) {
  absl::Status status;
  try {
    status = Load(stop);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the worker is out of memory");
  }
  SetExchange(nullptr);  // Before the weights go, which it may be writing to.
  if (!status.ok()) {
    scanned_.reset();
    host_shards_.reset();
    exclusive_locks_.clear();
    resident_model_->Drop();
    {
      const std::scoped_lock lock(mutex_);
      if (!stop.stop_requested()) error_ = std::move(status);
      footprint_ = {};
    }
    Enter(internal::LoadTaskState::FAILED);
  }
  Await(stop, [] { return false; }).IgnoreError();
  exclusive_locks_.clear();
  resident_model_->Release();
  // Each task has a new thread, and so its plan would linger in yet another of malloc's arenas.
  if (host_.sharing == Sharing::kShareable) malloc_trim(0);
  {
    const std::scoped_lock lock(mutex_);
    gone_ = true;
  }
  changed_();
}

absl::Status LoadTask::Load(const std::stop_token& stop) {
  std::shared_ptr<const Command> command;
  WL_RETURN_IF_ERROR(
      Await(stop, [&] { return (command = prepare_ ? prepare_ : scan_) != nullptr; }));
  if (command->has_scan()) {
    WL_RETURN_IF_ERROR(Scan(command->scan().record()));
    WL_RETURN_IF_ERROR(Await(stop, [&] { return (command = prepare_) != nullptr; }));
  }
  Enter(internal::LoadTaskState::PREPARING);
  WL_RETURN_IF_ERROR(Prepare(command->prepare(), stop));
  while (true) {
    WL_RETURN_IF_ERROR(Await(stop, [&] {
      return (command = stage_ ? stage_ : std::exchange(hash_, nullptr)) != nullptr;
    }));
    if (command->has_stage()) return Stage(command->stage(), stop);
    WL_RETURN_IF_ERROR(HashFiles(command->hash(), stop));
  }
}

absl::Status LoadTask::Scan(const internal::LoadRecord& record) {
  const auto step = TraceStep(progress_, "scan");
  const v1::LoadSpec& spec = record.request().spec();
  const std::string& path = io_.source.PathFor(record);
  ScanOptions options = ScanOptionsOf(spec);
  options.on_progress = [&] { ++progress_.steps; };
  auto found =
      io_.source.scan ? io_.source.scan(path) : ScanCheckpoint(*io_.source.storage, path, options);
  internal::WorkerMessage answer;
  if (absl::IsNotFound(found.status())) {
    *answer.mutable_scanned()->mutable_not_found() = ToError(found.status());
  } else {
    WL_RETURN_IF_ERROR(found.status());
    WL_ASSIGN_OR_RETURN(scanned_,
                        ScannedCheckpoint::Of(*io_.source.storage, *std::move(found), spec, path));
    *answer.mutable_scanned() = scanned_->message;
  }
  answer.mutable_scanned()->set_load(load_);
  Enter(internal::LoadTaskState::SCANNED, std::move(answer));
  return absl::OkStatus();
}

absl::Status LoadTask::Prepare(const Command::Prepare& prepare, const std::stop_token& stop) {
  const auto step = TraceStep(progress_, "prepare");
  WL_ASSIGN_OR_RETURN(const auto manifest, SharedManifest(prepare.manifest()));
  const bool scanned_here = scanned_ != nullptr || io_.source.scanned_here;
  scanned_.reset();
  auto host_shards = HostShards::Prepare(host_, io_, prepare.record(), manifest, progress_);
  if (scanned_here && absl::IsFailedPrecondition(host_shards.status())) {
    WL_RETURN_IF_ERROR(CheckStillScanned(io_.source, prepare.record(), *manifest));
  }
  WL_ASSIGN_OR_RETURN(host_shards_, std::move(host_shards));
  // This host's address for the checkpoint may be another than the one that was scanned.
  for (const std::unique_ptr<File>& file : host_shards_->files().all()) {
    if (file == nullptr || prepare.record().request().spec().allow_unversioned()) continue;
    WL_RETURN_IF_ERROR(CheckVersioned(*file));
  }
  const std::vector<uint64_t> replaces(prepare.replaces().begin(), prepare.replaces().end());
  if (std::ranges::count(replaces, load_) > 0) {
    return absl::InvalidArgumentError("a load cannot replace itself");
  }
  // Last, so that a bad checkpoint keeps nobody from the old version.
  WL_ASSIGN_OR_RETURN(exclusive_locks_, catalog_.LockExclusive(replaces, stop));
  internal::WorkerMessage answer;
  answer.mutable_prepared()->set_load(load_);
  *answer.mutable_prepared()->mutable_view() = host_shards_->files().view();
  Enter(internal::LoadTaskState::PREPARED, std::move(answer));
  return absl::OkStatus();
}

absl::Status LoadTask::HashFiles(const Command::Hash& hash, const std::stop_token& stop) {
  const auto step = TraceStep(progress_, "hash");
  WL_ASSIGN_OR_RETURN(const std::vector<uint64_t> hashes,
                      host_shards_->files().Hash(hash.files(), stop));
  internal::WorkerMessage answer;
  internal::WorkerMessage::Hashed& hashed = *answer.mutable_hashed();
  hashed.set_load(load_);
  *hashed.mutable_files() = hash.files();
  hashed.mutable_hashes()->Assign(hashes.begin(), hashes.end());
  {
    const std::scoped_lock lock(mutex_);
    wanted_.insert(answer.body_case());
  }
  Enter(internal::LoadTaskState::PREPARED, std::move(answer));
  return absl::OkStatus();
}

absl::Status LoadTask::Stage(const Command::Stage& stage, const std::stop_token& stop) {
  // Scanning and planning have freed far more than they keep.
  if (host_shards_->plan().plan().manifest().tensors().size() > kManyTensors) malloc_trim(0);
  if (stage.exchange()) {
    const auto step = TraceStep(progress_, "join exchange");
    // First, so that storage is being read while the memory is allocated.
    WL_ASSIGN_OR_RETURN(auto exchange, host_shards_->JoinExchange(stage, changed_));
    SetExchange(std::move(exchange));
  }
  WL_ASSIGN_OR_RETURN(Footprint footprint, host_shards_->Allocate(stop));
  {
    const std::scoped_lock lock(mutex_);
    footprint_ = std::move(footprint);
  }
  Enter(internal::LoadTaskState::READING);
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
  WL_ASSIGN_OR_RETURN(*staged.mutable_report(),
                      stage.exchange()
                          ? host_shards_->Receive(*exchange_, stop)
                          : host_shards_->Read(stage.through_cache(), stop, tell_early));
  if (!stage.exchange()) {
    progress_.recorder->Report(*staged.mutable_stage_times());
    *staged.mutable_file_outcomes() = host_shards_->file_outcomes();
  }
  if (record().request().spec().digest()) {
    const auto step = TraceStep(progress_, "digest");
    Enter(internal::LoadTaskState::DIGESTING);
    WL_ASSIGN_OR_RETURN(*staged.mutable_digests(),
                        DigestShards(host_shards_->weights(), progress_, stop));
  }
  resident_model_->Adopt(std::move(host_shards_));
  Enter(internal::LoadTaskState::STAGED, std::move(answer));
  // Until the commit, other hosts may still need blocks that this one can read.
  Await(stop, [&] { return phase_ > internal::LoadTaskState::STAGED; }).IgnoreError();
  return absl::OkStatus();
}

void LoadTask::SetExchange(std::unique_ptr<Exchange> exchange) {
  {
    const std::scoped_lock lock(mutex_);
    exchange_.swap(exchange);
  }
  changed_();
}

absl::Status LoadTask::Await(const std::stop_token& stop, const std::function<bool()>& condition) {
  std::unique_lock lock(mutex_);
  commanded_.wait(lock, stop, condition);
  return stop.stop_requested() ? absl::CancelledError("the load was dropped") : absl::OkStatus();
}

void LoadTask::Enter(Phase phase, std::optional<internal::WorkerMessage> answer) {
  {
    const std::scoped_lock lock(mutex_);
    phase_ = std::max(phase_, phase);
    if (answer.has_value()) answers_[answer->body_case()].Swap(&*answer);
    // The command and the answer both hold the whole manifest.
    if (phase_ > internal::LoadTaskState::SCANNED) {
      prepare_.reset();
      answers_.erase(internal::WorkerMessage::kScanned);
    }
  }
  changed_();
}

}  // namespace weightlift
