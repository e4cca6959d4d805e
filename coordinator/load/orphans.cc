#include "coordinator/load/orphans.h"

#include <memory>
#include <utility>

#include "coordinator/load/recovery.h"

namespace weightlift {

using internal::Command;
using internal::Part;

void Strays::AskAboutParts(absl::Time now) {
  std::erase_if(asked_, [&](const auto& asked) { return now - asked.second > timeouts_.retry; });
  for (const auto& [id, member] : fleet_.members()) {
    if (!member.connected()) continue;
    for (const Part& part : member.state.parts()) {
      if (const LoadEntry* entry = registry_.Find(part.load()); entry != nullptr) {
        if (!entry->doubtful || !WasCommitted(part)) continue;
        if (entry->abandoned() && !entry->unloaded && part.phase() == Part::COMMITTED) {
          // It was given up on the word of workers that had been replaced.
          registry_.Remove(part.load());
        } else if (entry->load.phase() != Load::Phase::kRecovering) {
          continue;
        }
      }
      if (!asked_.emplace(std::pair(part.load(), WasCommitted(part)), now).second) continue;
      auto describe = std::make_shared<Command>();
      describe->set_load(part.load());
      describe->mutable_describe();
      fleet_.Send(id, std::move(describe));
    }
  }
}

void Strays::Drop(absl::Time now) {
  std::erase_if(dropped_, [&](const auto& sent) { return now - sent.second > timeouts_.retry; });
  for (const auto& [id, member] : fleet_.members()) {
    if (!member.connected()) continue;
    for (const Part& part : member.state.parts()) {
      const LoadEntry* entry = registry_.Find(part.load());
      if (entry != nullptr && entry->load.phase() != Load::Phase::kRecovering &&
          part.phase() < Part::DROPPING && !entry->load.seats().HostOf(id).has_value()) {
        SendDrop(id, part.load(), /*for_loan=*/false, now);
      }
    }
    for (const internal::Loan& loan : member.state.loans()) {
      const LoadEntry* entry = registry_.Find(loan.load());
      if (entry == nullptr || !entry->load.exchanging()) {
        SendDrop(id, loan.load(), /*for_loan=*/true, now);
      }
    }
  }
}

void Strays::SendDrop(const std::string& worker, uint64_t load, bool for_loan, absl::Time now) {
  if (!dropped_.emplace(std::tuple(worker, load, for_loan), now).second) return;
  auto drop = std::make_shared<Command>();
  drop->set_load(load);
  drop->set_for_loan(for_loan);
  drop->mutable_drop();
  fleet_.Send(worker, std::move(drop));
}

}  // namespace weightlift
