#include "coordinator/simulation/model_worker.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/plan/host_plan.h"
#include "loader/plan/record.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

using internal::Command;
using Wire = internal::LoadTaskState;

bool IsAtWork(Wire::Phase phase) {
  return phase == Wire::SCANNING || phase == Wire::PREPARING || phase == Wire::READING;
}

bool HasAll(const ModelFiles& files) { return std::ranges::all_of(files, &ModelFile::present); }

}  // namespace

void ModelWorker::Handle(const Command& command) {
  if (command.has_send_resident() || command.for_peer_transfer())
    return HandlePeerTransfer(command);
  if (command.has_scan()) load_tasks_.try_emplace(command.load(), command.scan().record());
  if (command.has_prepare()) load_tasks_.try_emplace(command.load(), command.prepare().record());
  const auto found = load_tasks_.find(command.load());
  if (found == load_tasks_.end()) return;
  LoadTask& load_task = found->second;
  if (command.has_scan() || command.has_prepare())
    machine.histories.Merge(HistoryAtStart(load_task.record));
  if (command.has_describe()) *answers_.emplace_back().mutable_record() = load_task.record;
  if ((command.has_scan() && load_task.phase == Wire::SCANNED) ||
      (command.has_prepare() && load_task.phase == Wire::PREPARED) ||
      (command.has_stage() && load_task.phase == Wire::STAGED)) {
    Answer(load_task);
  }
  if (command.has_prepare() && load_task.phase <= Wire::SCANNED)
    Prepare(command.prepare(), load_task);
  if (load_task.sender.has_value()) {
    load_task.sender->Handle(command);
  } else if (load_task.phase == Wire::PREPARED) {
    if (command.has_hash()) Hash(command.hash(), load_task);
    if (command.has_stage()) Stage(command.stage(), load_task);
  }
  if (command.has_commit() && load_task.phase == Wire::STAGED) {
    load_task.phase = Wire::COMMITTED;
    machine.histories.Merge(HistoryAtCommit(load_task.record));
    const auto& workers = command.commit().workers();
    if (!workers.empty()) *load_task.record.mutable_workers() = workers;
  }
  if (command.has_drop()) load_task.phase = std::max(load_task.phase, Wire::DROPPING);
  if (load_task.phase > Wire::STAGED) load_task.sender.reset();
}

void ModelWorker::Prepare(const Command::Prepare& prepare, LoadTask& load_task) {
  load_task.phase = Wire::PREPARING;
  load_task.record = prepare.record();
  load_task.host =
      std::ranges::find(load_task.record.workers(), id_) - load_task.record.workers().begin();
  const auto manifest =
      std::make_shared<const Manifest>(DecodeManifest(prepare.manifest()).value());
  const Plan plan = PlanOfRecord(manifest, load_task.record).value();
  load_task.planned_bytes = HostPlan::Create(plan, load_task.host).value().devices()[0].bytes;
  load_task.planned_files = manifest->files();
  load_task.replaces = {prepare.replaces().begin(), prepare.replaces().end()};
  for (const uint64_t old : load_task.replaces) {
    if (!load_tasks_.contains(old) || load_tasks_[old].clients == 0) continue;
    load_task.phase = Wire::FAILED;
    load_task.error = absl::FailedPreconditionError("attached");
  }
  if (load_task.record.request().spec().strategy() == "local" && !HasAll(machine.files)) {
    load_task.phase = Wire::FAILED;
    load_task.error = absl::NotFoundError("a file is missing");
  }
}

void ModelWorker::Answer(const LoadTask& load_task) {
  if (load_task.phase == Wire::SCANNED) return AnswerScan(load_task);
  internal::WorkerMessage& answer = answers_.emplace_back();
  if (load_task.phase == Wire::STAGED)
    return answer.mutable_staged()->set_load(load_task.record.id());
  answer.mutable_prepared()->set_load(load_task.record.id());
  internal::StorageView& view = *answer.mutable_prepared()->mutable_view();
  view.set_shared(machine.shared_storage);
  for (uint32_t file = 0; file < kModelFiles; ++file) {
    if (!machine.files[file].present) {
      view.add_missing_files(file);
    } else {
      IsProven(load_task, file) ? view.add_proven_files(file) : view.add_unproven_files(file);
    }
  }
}

void ModelWorker::AnswerScan(const LoadTask& load_task) {
  internal::WorkerMessage::Scanned& scanned = *answers_.emplace_back().mutable_scanned();
  scanned.set_load(load_task.record.id());
  if (!load_task.scanned) {
    *scanned.mutable_not_found() = ToError(absl::NotFoundError("a file is missing"));
    return;
  }
  scanned.set_manifest(
      EncodeManifest(ModelManifest(load_task.record.request().spec().checkpoint(), machine.files)));
  scanned.set_fingerprint(scanned.manifest());
  scanned.mutable_view()->set_shared(machine.shared_storage);
}

void ModelWorker::Work() {
  for (auto& [id, peer_transfer] : peer_transfers_) SendResident(peer_transfer);
  for (auto& [id, load_task] : load_tasks_) {
    if (load_task.phase == Wire::DROPPING) load_task.phase = Wire::RETIRED;
    if (load_task.sender.has_value()) {
      Exchange(load_task);
    } else if (IsAtWork(load_task.phase)) {
      ++load_task.steps;
      if (load_task.phase == Wire::SCANNING) load_task.scanned = HasAll(machine.files);
      load_task.phase = load_task.phase == Wire::READING
                            ? Wire::STAGED
                            : static_cast<Wire::Phase>(load_task.phase + 1);
      Answer(load_task);
    }
  }
  std::erase_if(load_tasks_, [](const auto& entry) {
    return entry.second.phase == Wire::RETIRED && entry.second.clients == 0;
  });
}

bool ModelWorker::Fail(const absl::Status& error) {
  bool any = false;
  for (auto& [id, load_task] : load_tasks_) {
    if (!IsAtWork(load_task.phase)) continue;
    load_task = {.record = load_task.record, .phase = Wire::FAILED, .error = error};
    any = true;
  }
  return any;
}

bool ModelWorker::Attach(bool trainer) {
  std::set<uint64_t> locked;
  for (const auto& [id, load_task] : load_tasks_) {
    if (load_task.phase < Wire::FAILED)
      locked.insert(load_task.replaces.begin(), load_task.replaces.end());
  }
  LoadTask* newest = nullptr;
  for (auto& [id, load_task] : load_tasks_) {
    if (load_task.phase == Wire::COMMITTED && !locked.contains(id)) newest = &load_task;
  }
  if (newest == nullptr) return false;
  ++newest->clients;
  newest->dirty = newest->dirty || trainer;
  return true;
}

void ModelWorker::DetachAll() {
  for (auto& [id, load_task] : load_tasks_) load_task.clients = 0;
}

uint64_t ModelWorker::used_bytes() const {
  uint64_t used = 0;
  for (const auto& [id, load_task] : load_tasks_) used += load_task.bytes;
  return used;
}

internal::WorkerMessage ModelWorker::State() {
  internal::WorkerMessage message;
  internal::WorkerState& state = *message.mutable_state();
  state.set_id(id_);
  state.set_label(absl::StrCat("worker ", id_));
  state.set_incarnation(incarnation_);
  state.set_sequence(++sequence_);
  if (machine.host_index.has_value()) state.set_host_index(*machine.host_index);
  state.set_peer_address(address());
  state.set_machine(machine.name);
  internal::Device& device = *state.add_devices();
  device.set_cuda(true);
  device.set_uuid(id_);
  device.add_pools(id_);
  internal::Pool& pool = *state.add_pools();
  pool.set_key(id_);
  pool.set_description("its GPU");
  pool.set_free_bytes(machine.capacity - std::min(machine.capacity, used_bytes()));
  internal::Pool& memory = *state.add_pools();
  memory.set_key(id_ + " memory");
  memory.set_description("its memory");
  memory.set_free_bytes(machine.staging_capacity);
  state.add_staging_pools(memory.key());
  for (const auto& [id, load_task] : load_tasks_) {
    Wire& wire = *state.add_load_tasks();
    wire.set_load(id);
    wire.set_phase(load_task.phase);
    wire.set_steps(load_task.steps);
    wire.set_clients(load_task.clients);
    wire.add_device_bytes(load_task.bytes);
    if (!load_task.error.ok()) *wire.mutable_error() = ToError(load_task.error);
    wire.set_dirty(load_task.dirty);
    if (!load_task.sender.has_value()) continue;
    const uint64_t block_bytes = load_task.sender->routes().block_bytes;
    wire.set_done_bytes(load_task.blocks_received * block_bytes);
    internal::ExchangeState& exchange = *wire.mutable_exchange() = load_task.survey;
    load_task.sender->Report(exchange);
    exchange.mutable_counts()->set_storage_bytes(load_task.blocks_read * block_bytes);
    exchange.mutable_counts()->set_received_bytes(load_task.blocks_received);
  }
  for (const auto& [id, peer_transfer] : peer_transfers_) {
    internal::PeerTransferState& wire = *state.add_peer_transfers();
    wire.set_load(id);
    peer_transfer.sender.Report(*wire.mutable_exchange());
    if (peer_transfer.failed)
      *wire.mutable_error() = ToError(absl::AbortedError("the weights are gone"));
  }
  return message;
}

internal::WorkerMessage ModelWorker::FirstState() {
  internal::WorkerMessage message = State();
  for (const auto& [name, history] : machine.histories.all()) {
    *message.mutable_state()->add_histories() = history;
  }
  return message;
}

v1::LoadRequest ModelRequest(const std::string& name, uint64_t mebibytes,
                             const std::vector<std::string>& workers) {
  v1::LoadRequest request;
  request.set_name(name);
  request.mutable_spec()->set_checkpoint(absl::StrCat(mebibytes));
  request.mutable_workers()->Assign(workers.begin(), workers.end());
  return request;
}

}  // namespace weightlift
