// A ModelWorker's files, exchanges and loans.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "coordinator/simulation/model_worker.h"

namespace weightlift {

using internal::Command;
using Wire = internal::Part;

std::string ModelWorker::address() const {
  return machine.has_peer_address ? absl::StrCat(id_, ":", incarnation_) : "";
}

bool ModelWorker::IsExchanging() const {
  return !loans_.empty() || std::ranges::any_of(parts_, [](const auto& entry) {
    return entry.second.sender.has_value();
  });
}

bool ModelWorker::IsProven(const Part& part, uint32_t file) const {
  return part.scanned ||
         part.planned_files[file].identity == absl::StrCat(machine.files[file].identity);
}

void ModelWorker::Hash(const Command::Hash& hash, Part& part) {
  internal::WorkerMessage::Hashed& hashed = *answers_.emplace_back().mutable_hashed();
  hashed.set_load(part.record.id());
  for (const uint32_t file : hash.files()) {
    world_->Require(machine.files[file].present, "a host was to hash a file that it lacks");
    if (part.hashed.insert(file).second) ++world_->counts["hashed"];
    hashed.add_files(file);
    hashed.add_hashes(machine.files[file].content);
  }
}

void ModelWorker::ReadFile(const Part& part, uint32_t file) {
  const ModelFile& own = machine.files[file];
  world_->Require(own.present && own.content == part.planned_files[file].header_hash &&
                      (IsProven(part, file) || part.hashed.contains(file)),
                  "a host read a file that it may not");
}

void ModelWorker::Stage(const Command::Stage& stage, Part& part) {
  if (!stage.exchange()) {
    for (uint32_t file = 0; file < kModelFiles; ++file) ReadFile(part, file);
    part.phase = Wire::READING;
    part.bytes = part.planned_bytes;
    return;
  }
  const ModelRoutes& routes = world_->RoutesOf(part.record, stage.lending());
  part.sender.emplace(*world_, routes, part.record.id());
  for (uint32_t supply = 0; supply < routes.wanted_by.size(); ++supply) {
    for (uint64_t block = 0; block < routes.file_of.size(); ++block) {
      if (std::ranges::binary_search(routes.wanted_by[supply][block], part.host)) {
        part.lacking.emplace(supply, block);
      }
    }
  }
}

bool ModelWorker::Accept(const ModelParcel& parcel) {
  const auto found = parts_.find(parcel.load);
  if (found == parts_.end() || !found->second.sender.has_value()) return true;
  Part& part = found->second;
  if (part.phase < Wire::READING) return false;
  if (part.lacking.erase({parcel.supply, parcel.block}) > 0) {
    ++part.blocks_received;
    ++part.steps;
  }
  return true;
}

void ModelWorker::Exchange(Part& part) {
  if (part.phase == Wire::PREPARED) {
    part.phase = Wire::READING;
    part.bytes = part.planned_bytes;
  }
  const auto read = [&](const ModelParcel& parcel) {
    ReadFile(part, part.sender->routes().file_of[parcel.block]);
    ++part.blocks_read;
    ++world_->counts[parcel.supply == 0 ? "block read" : "storage stood in"];
  };
  if (part.sender->Work(id_, machine.pace, read)) ++part.steps;
  if (part.survey.survey() < part.sender->survey()) {
    part.survey.Clear();
    part.survey.set_survey(part.sender->survey());
    internal::Blocks* blocks = nullptr;
    for (const auto& [supply, block] : part.lacking) {
      if (blocks == nullptr || blocks->supply() != supply) blocks = part.survey.add_lacking();
      blocks->set_supply(supply);
      blocks->add_runs(block);
      blocks->add_runs(block + 1);
    }
  }
  if (part.phase == Wire::READING && part.lacking.empty()) {
    part.phase = Wire::STAGED;
    Answer(part);
  }
}

void ModelWorker::HandleLoan(const Command& command) {
  if (command.has_lend()) {
    const Command::Lend& lend = command.lend();
    const ModelRoutes& routes = world_->RoutesOf(lend.record(), lend.lending());
    world_->Require(lend.record().fingerprint() == lend.lending().record().fingerprint(),
                    "a load borrowed from another checkpoint");
    loans_.try_emplace(command.load(), lend.lending().record().id(),
                       ModelSender(*world_, routes, command.load()));
  } else if (command.has_drop()) {
    loans_.erase(command.load());
  } else if (const auto loan = loans_.find(command.load()); loan != loans_.end()) {
    loan->second.sender.Handle(command);
  }
}

void ModelWorker::Lend(Loan& loan) {
  const auto source = parts_.find(loan.source);
  if (source == parts_.end() || source->second.phase != Wire::COMMITTED || source->second.dirty) {
    if (!std::exchange(loan.failed, true)) ++world_->counts["loan failed"];
  }
  if (loan.failed) return;
  loan.sender.Work(id_, machine.pace, [&](const ModelParcel& parcel) {
    world_->Require(std::ranges::count(loan.sender.routes().holders[parcel.supply], id_) == 1,
                    "a worker was to lend what it does not hold");
    ++world_->counts["block lent"];
  });
}

}  // namespace weightlift
