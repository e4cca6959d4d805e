// A ModelWorker's files, exchanges and peer transfers.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "coordinator/simulation/model_worker.h"

namespace weightlift {

using internal::Command;
using Wire = internal::LoadTaskState;

std::string ModelWorker::address() const {
  return machine.has_peer_address ? absl::StrCat(id_, ":", incarnation_) : "";
}

bool ModelWorker::IsExchanging() const {
  return !peer_transfers_.empty() || std::ranges::any_of(load_tasks_, [](const auto& entry) {
    return entry.second.sender.has_value();
  });
}

bool ModelWorker::IsProven(const LoadTask& load_task, uint32_t file) const {
  return load_task.scanned ||
         load_task.planned_files[file].identity == absl::StrCat(machine.files[file].identity);
}

void ModelWorker::Hash(const Command::Hash& hash, LoadTask& load_task) {
  internal::WorkerMessage::Hashed& hashed = *answers_.emplace_back().mutable_hashed();
  hashed.set_load(load_task.record.id());
  for (const uint32_t file : hash.files()) {
    world_->Require(machine.files[file].present, "a host was to hash a file that it lacks");
    if (load_task.hashed.insert(file).second) ++world_->counts["hashed"];
    hashed.add_files(file);
    hashed.add_hashes(machine.files[file].content);
  }
}

void ModelWorker::ReadFile(const LoadTask& load_task, uint32_t file) {
  const ModelFile& own = machine.files[file];
  world_->Require(own.present && own.content == load_task.planned_files[file].header_hash &&
                      (IsProven(load_task, file) || load_task.hashed.contains(file)),
                  "a host read a file that it may not");
}

void ModelWorker::Stage(const Command::Stage& stage, LoadTask& load_task) {
  if (!stage.exchange()) {
    for (uint32_t file = 0; file < kModelFiles; ++file) ReadFile(load_task, file);
    load_task.phase = Wire::READING;
    load_task.bytes = load_task.planned_bytes;
    return;
  }
  const ModelRoutes& routes = world_->RoutesOf(load_task.record, stage.resident_source());
  load_task.sender.emplace(*world_, routes, load_task.record.id(), stage.topology(),
                           load_task.host);
  for (uint32_t source_id = 0; source_id < routes.wanted_by.size(); ++source_id) {
    for (uint64_t block = 0; block < routes.file_of.size(); ++block) {
      if (std::ranges::binary_search(routes.wanted_by[source_id][block], load_task.host)) {
        load_task.lacking.emplace(source_id, block);
      }
    }
  }
}

bool ModelWorker::Accept(const ModelChunk& chunk) {
  const auto found = load_tasks_.find(chunk.load);
  if (found == load_tasks_.end() || !found->second.sender.has_value()) return true;
  LoadTask& load_task = found->second;
  if (load_task.phase < Wire::READING) return false;
  if (load_task.lacking.erase({chunk.source_id, chunk.block}) > 0) {
    ++load_task.blocks_received;
    ++load_task.steps;
  }
  if (chunk.branch.size > 0) load_task.sender->Relay(chunk);
  return true;
}

void ModelWorker::Exchange(LoadTask& load_task) {
  if (load_task.phase == Wire::PREPARED) {
    load_task.phase = Wire::READING;
    load_task.bytes = load_task.planned_bytes;
  }
  const auto read = [&](const ModelChunk& chunk) {
    ReadFile(load_task, load_task.sender->routes().file_of[chunk.block]);
    ++load_task.blocks_read;
    ++world_->counts[chunk.source_id == 0 ? "block read" : "storage stood in"];
  };
  if (load_task.sender->Work(id_, machine.pace, read)) ++load_task.steps;
  if (load_task.survey.survey() < load_task.sender->survey()) {
    load_task.survey.Clear();
    load_task.survey.set_survey(load_task.sender->survey());
    internal::Blocks* blocks = nullptr;
    for (const auto& [source_id, block] : load_task.lacking) {
      if (blocks == nullptr || blocks->source_id() != source_id)
        blocks = load_task.survey.add_lacking();
      blocks->set_source_id(source_id);
      blocks->add_runs(block);
      blocks->add_runs(block + 1);
    }
  }
  if (load_task.phase == Wire::READING && load_task.lacking.empty()) {
    load_task.phase = Wire::STAGED;
    Answer(load_task);
  }
}

void ModelWorker::HandlePeerTransfer(const Command& command) {
  if (command.has_send_resident()) {
    const Command::SendResident& send_resident = command.send_resident();
    const ModelRoutes& routes =
        world_->RoutesOf(send_resident.record(), send_resident.resident_source());
    world_->Require(send_resident.record().fingerprint() ==
                        send_resident.resident_source().record().fingerprint(),
                    "a load took bytes of another checkpoint");
    peer_transfers_.try_emplace(
        command.load(), send_resident.resident_source().record().id(),
        ModelSender(*world_, routes, command.load(), send_resident.topology(), std::nullopt));
  } else if (command.has_drop()) {
    peer_transfers_.erase(command.load());
  } else if (const auto peer_transfer = peer_transfers_.find(command.load());
             peer_transfer != peer_transfers_.end()) {
    peer_transfer->second.sender.Handle(command);
  }
}

void ModelWorker::SendResident(PeerTransfer& peer_transfer) {
  const auto source = load_tasks_.find(peer_transfer.source);
  if (source == load_tasks_.end() || source->second.phase != Wire::COMMITTED ||
      source->second.dirty) {
    if (!std::exchange(peer_transfer.failed, true)) ++world_->counts["peer transfer failed"];
  }
  if (peer_transfer.failed) return;
  peer_transfer.sender.Work(id_, machine.pace, [&](const ModelChunk& chunk) {
    world_->Require(
        std::ranges::count(peer_transfer.sender.routes().holders[chunk.source_id], id_) == 1,
        "a worker was to send what it does not hold");
    ++world_->counts["block sent by a source peer"];
  });
}

}  // namespace weightlift
