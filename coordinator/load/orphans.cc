#include "coordinator/load/orphans.h"

#include <memory>
#include <utility>

#include "coordinator/load/recovery.h"

namespace weightlift {

using internal::Command;
using internal::LoadTaskState;

void Orphans::AskAboutLoadTasks(absl::Time now) {
  std::erase_if(asked_, [&](const auto& asked) { return now - asked.second > timeouts_.retry; });
  for (const auto& [id, member] : fleet_.members()) {
    if (!member.connected()) continue;
    for (const LoadTaskState& load_task : member.state.load_tasks()) {
      if (const LoadEntry* entry = registry_.Find(load_task.load()); entry != nullptr) {
        if (!entry->doubtful || !WasCommitted(load_task)) continue;
        if (entry->abandoned() && !entry->unloaded &&
            load_task.phase() == LoadTaskState::COMMITTED) {
          // The load was given up on the word of workers that had been replaced.
          registry_.Remove(load_task.load());
        } else if (entry->load.phase() != Load::Phase::kRecovering) {
          continue;
        }
      }
      if (!asked_.emplace(std::pair(load_task.load(), WasCommitted(load_task)), now).second)
        continue;
      auto describe = std::make_shared<Command>();
      describe->set_load(load_task.load());
      describe->mutable_describe();
      fleet_.Send(id, std::move(describe));
    }
  }
}

void Orphans::Drop(absl::Time now) {
  std::erase_if(dropped_, [&](const auto& sent) { return now - sent.second > timeouts_.retry; });
  for (const auto& [id, member] : fleet_.members()) {
    if (!member.connected()) continue;
    for (const LoadTaskState& load_task : member.state.load_tasks()) {
      const LoadEntry* entry = registry_.Find(load_task.load());
      if (entry != nullptr && entry->load.phase() != Load::Phase::kRecovering &&
          load_task.phase() < LoadTaskState::DROPPING &&
          !entry->load.ranks().HostOf(id).has_value()) {
        SendDrop(id, load_task.load(), /*for_peer_transfer=*/false, now);
      }
    }
    for (const internal::PeerTransferState& peer_transfer : member.state.peer_transfers()) {
      const LoadEntry* entry = registry_.Find(peer_transfer.load());
      if (entry == nullptr || !entry->load.exchanging()) {
        SendDrop(id, peer_transfer.load(), /*for_peer_transfer=*/true, now);
      }
    }
  }
}

void Orphans::SendDrop(const std::string& worker, uint64_t load, bool for_peer_transfer,
                       absl::Time now) {
  if (!dropped_.emplace(std::tuple(worker, load, for_peer_transfer), now).second) return;
  auto drop = std::make_shared<Command>();
  drop->set_load(load);
  drop->set_for_peer_transfer(for_peer_transfer);
  drop->mutable_drop();
  fleet_.Send(worker, std::move(drop));
}

}  // namespace weightlift
