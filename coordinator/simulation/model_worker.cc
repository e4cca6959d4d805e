#include "coordinator/simulation/model_worker.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/layout/testing.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

using internal::Command;
using Wire = internal::Part;

uint64_t BytesOf(const internal::LoadRecord& record) {
  return std::stoull(record.request().spec().checkpoint()) * kMiB;
}

bool IsAtWork(Wire::Phase phase) {
  return phase == Wire::SCANNING || phase == Wire::PREPARING || phase == Wire::READING;
}

}  // namespace

void ModelWorker::Handle(const Command& command) {
  if (command.has_scan()) parts_.try_emplace(command.load(), command.scan().record());
  if (command.has_prepare()) parts_.try_emplace(command.load(), command.prepare().record());
  const auto found = parts_.find(command.load());
  if (found == parts_.end()) return;
  Part& part = found->second;
  if (command.has_describe()) *answers_.emplace_back().mutable_record() = part.record;
  if (command.has_scan() && part.phase == Wire::SCANNED) Answer(part);
  if (command.has_prepare() && part.phase <= Wire::SCANNED) Prepare(command.prepare(), part);
  if (command.has_stage() && part.phase == Wire::STAGED) Answer(part);
  if (command.has_stage() && part.phase == Wire::PREPARED) {
    part.phase = Wire::READING;
    part.bytes = part.planned_bytes;
  }
  if (command.has_commit() && part.phase == Wire::STAGED) part.phase = Wire::COMMITTED;
  if (command.has_drop()) part.phase = std::max(part.phase, Wire::DROPPING);
}

void ModelWorker::Prepare(const Command::Prepare& prepare, Part& part) {
  part.phase = Wire::PREPARING;
  part.planned_bytes = BytesOf(part.record);
  part.replaces = {prepare.replaces().begin(), prepare.replaces().end()};
  for (const uint64_t old : part.replaces) {
    if (!parts_.contains(old) || parts_[old].clients == 0) continue;
    part.phase = Wire::FAILED;
    part.error = absl::FailedPreconditionError("attached");
  }
}

void ModelWorker::Answer(const Part& part) {
  internal::WorkerMessage& answer = answers_.emplace_back();
  if (part.phase == Wire::STAGED) return answer.mutable_staged()->set_load(part.record.id());
  answer.mutable_scanned()->set_load(part.record.id());
  answer.mutable_scanned()->set_manifest(
      EncodeManifest(ManifestOf({{"w", {BytesOf(part.record)}, DType::kU8}})));
}

void ModelWorker::Work() {
  for (auto& [id, part] : parts_) {
    if (part.phase == Wire::DROPPING) part.phase = Wire::RETIRED;
    if (!IsAtWork(part.phase)) continue;
    ++part.steps;
    part.phase =
        part.phase == Wire::READING ? Wire::STAGED : static_cast<Wire::Phase>(part.phase + 1);
    if (part.phase != Wire::PREPARED) Answer(part);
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

bool ModelWorker::Attach() {
  std::set<uint64_t> barred;
  for (const auto& [id, part] : parts_) {
    if (part.phase < Wire::FAILED) barred.insert(part.replaces.begin(), part.replaces.end());
  }
  Part* newest = nullptr;
  for (auto& [id, part] : parts_) {
    if (part.phase == Wire::COMMITTED && !barred.contains(id)) newest = &part;
  }
  if (newest != nullptr) ++newest->clients;
  return newest != nullptr;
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
  if (host_index.has_value()) state.set_host_index(*host_index);
  internal::Device& device = *state.add_devices();
  device.set_cuda(true);
  device.set_uuid(id_);
  device.add_pools(id_);
  internal::Pool& pool = *state.add_pools();
  pool.set_key(id_);
  pool.set_description("its GPU");
  pool.set_free_bytes(capacity_ - std::min(capacity_, used_bytes()));
  for (const auto& [id, part] : parts_) {
    Wire& wire = *state.add_parts();
    wire.set_load(id);
    wire.set_phase(part.phase);
    wire.set_steps(part.steps);
    wire.set_clients(part.clients);
    wire.add_device_bytes(part.bytes);
    if (!part.error.ok()) *wire.mutable_error() = ToError(part.error);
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
