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
using Wire = internal::Part;

bool IsAtWork(Wire::Phase phase) {
  return phase == Wire::SCANNING || phase == Wire::PREPARING || phase == Wire::READING;
}

bool HasAll(const ModelFiles& files) { return std::ranges::all_of(files, &ModelFile::present); }

}  // namespace

void ModelWorker::Handle(const Command& command) {
  if (command.has_lend() || command.for_loan()) return HandleLoan(command);
  if (command.has_scan()) parts_.try_emplace(command.load(), command.scan().record());
  if (command.has_prepare()) parts_.try_emplace(command.load(), command.prepare().record());
  const auto found = parts_.find(command.load());
  if (found == parts_.end()) return;
  Part& part = found->second;
  if (command.has_scan() || command.has_prepare())
    machine.histories.Merge(HistoryAtStart(part.record));
  if (command.has_describe()) *answers_.emplace_back().mutable_record() = part.record;
  if ((command.has_scan() && part.phase == Wire::SCANNED) ||
      (command.has_prepare() && part.phase == Wire::PREPARED) ||
      (command.has_stage() && part.phase == Wire::STAGED)) {
    Answer(part);
  }
  if (command.has_prepare() && part.phase <= Wire::SCANNED) Prepare(command.prepare(), part);
  if (part.sender.has_value()) {
    part.sender->Handle(command);
  } else if (part.phase == Wire::PREPARED) {
    if (command.has_hash()) Hash(command.hash(), part);
    if (command.has_stage()) Stage(command.stage(), part);
  }
  if (command.has_commit() && part.phase == Wire::STAGED) {
    part.phase = Wire::COMMITTED;
    machine.histories.Merge(HistoryAtCommit(part.record));
    const auto& workers = command.commit().workers();
    if (!workers.empty()) *part.record.mutable_workers() = workers;
  }
  if (command.has_drop()) part.phase = std::max(part.phase, Wire::DROPPING);
  if (part.phase > Wire::STAGED) part.sender.reset();
}

void ModelWorker::Prepare(const Command::Prepare& prepare, Part& part) {
  part.phase = Wire::PREPARING;
  part.record = prepare.record();
  part.host = std::ranges::find(part.record.workers(), id_) - part.record.workers().begin();
  const auto manifest =
      std::make_shared<const Manifest>(DecodeManifest(prepare.manifest()).value());
  const Plan plan = PlanOfRecord(manifest, part.record).value();
  part.planned_bytes = HostPlan::Create(plan, part.host).value().devices()[0].bytes;
  part.planned_files = manifest->files();
  part.replaces = {prepare.replaces().begin(), prepare.replaces().end()};
  for (const uint64_t old : part.replaces) {
    if (!parts_.contains(old) || parts_[old].clients == 0) continue;
    part.phase = Wire::FAILED;
    part.error = absl::FailedPreconditionError("attached");
  }
  if (part.record.request().spec().strategy() == "local" && !HasAll(machine.files)) {
    part.phase = Wire::FAILED;
    part.error = absl::NotFoundError("a file is missing");
  }
}

void ModelWorker::Answer(const Part& part) {
  if (part.phase == Wire::SCANNED) return AnswerScan(part);
  internal::WorkerMessage& answer = answers_.emplace_back();
  if (part.phase == Wire::STAGED) return answer.mutable_staged()->set_load(part.record.id());
  answer.mutable_prepared()->set_load(part.record.id());
  internal::StorageView& view = *answer.mutable_prepared()->mutable_view();
  view.set_shared(machine.shared_storage);
  view.set_machine(id_);
  for (uint32_t file = 0; file < kModelFiles; ++file) {
    if (!machine.files[file].present) {
      view.add_missing_files(file);
    } else {
      IsProven(part, file) ? view.add_proven_files(file) : view.add_unproven_files(file);
    }
  }
}

void ModelWorker::AnswerScan(const Part& part) {
  internal::WorkerMessage::Scanned& scanned = *answers_.emplace_back().mutable_scanned();
  scanned.set_load(part.record.id());
  if (!part.scanned) {
    *scanned.mutable_not_found() = ToError(absl::NotFoundError("a file is missing"));
    return;
  }
  scanned.set_manifest(
      EncodeManifest(ModelManifest(part.record.request().spec().checkpoint(), machine.files)));
  scanned.set_fingerprint(scanned.manifest());
  scanned.mutable_view()->set_shared(machine.shared_storage);
}

void ModelWorker::Work() {
  for (auto& [id, loan] : loans_) Lend(loan);
  for (auto& [id, part] : parts_) {
    if (part.phase == Wire::DROPPING) part.phase = Wire::RETIRED;
    if (part.sender.has_value()) {
      Exchange(part);
    } else if (IsAtWork(part.phase)) {
      ++part.steps;
      if (part.phase == Wire::SCANNING) part.scanned = HasAll(machine.files);
      part.phase =
          part.phase == Wire::READING ? Wire::STAGED : static_cast<Wire::Phase>(part.phase + 1);
      Answer(part);
    }
  }
  std::erase_if(parts_, [](const auto& entry) {
    return entry.second.phase == Wire::RETIRED && entry.second.clients == 0;
  });
}

bool ModelWorker::Fail(const absl::Status& error) {
  bool any = false;
  for (auto& [id, part] : parts_) {
    if (!IsAtWork(part.phase)) continue;
    part = {.record = part.record, .phase = Wire::FAILED, .error = error};
    any = true;
  }
  return any;
}

bool ModelWorker::Attach(bool trainer) {
  std::set<uint64_t> barred;
  for (const auto& [id, part] : parts_) {
    if (part.phase < Wire::FAILED) barred.insert(part.replaces.begin(), part.replaces.end());
  }
  Part* newest = nullptr;
  for (auto& [id, part] : parts_) {
    if (part.phase == Wire::COMMITTED && !barred.contains(id)) newest = &part;
  }
  if (newest == nullptr) return false;
  ++newest->clients;
  newest->dirty = newest->dirty || trainer;
  return true;
}

void ModelWorker::DetachAll() {
  for (auto& [id, part] : parts_) part.clients = 0;
}

uint64_t ModelWorker::used_bytes() const {
  uint64_t used = 0;
  for (const auto& [id, part] : parts_) used += part.bytes;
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
  for (const auto& [id, part] : parts_) {
    Wire& wire = *state.add_parts();
    wire.set_load(id);
    wire.set_phase(part.phase);
    wire.set_steps(part.steps);
    wire.set_clients(part.clients);
    wire.add_device_bytes(part.bytes);
    if (!part.error.ok()) *wire.mutable_error() = ToError(part.error);
    wire.set_dirty(part.dirty);
    wire.set_done_bytes(part.blocks_received);
    if (!part.sender.has_value()) continue;
    internal::ExchangeState& exchange = *wire.mutable_exchange() = part.survey;
    part.sender->Report(exchange);
    exchange.mutable_counts()->set_storage_bytes(part.blocks_read);
    exchange.mutable_counts()->set_received_bytes(part.blocks_received);
  }
  for (const auto& [id, loan] : loans_) {
    internal::Loan& wire = *state.add_loans();
    wire.set_load(id);
    loan.sender.Report(*wire.mutable_exchange());
    if (loan.failed) *wire.mutable_error() = ToError(absl::AbortedError("the weights are gone"));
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
