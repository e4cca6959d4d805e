#include "coordinator/membership/fleet.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace weightlift {

const internal::LoadTaskState* Member::LoadTaskOf(uint64_t load) const {
  for (const internal::LoadTaskState& load_task : state.load_tasks()) {
    if (load_task.load() == load) return &load_task;
  }
  return nullptr;
}

const internal::PeerTransferState* Member::PeerTransferTo(uint64_t load) const {
  for (const internal::PeerTransferState& peer_transfer : state.peer_transfers()) {
    if (peer_transfer.load() == load) return &peer_transfer;
  }
  return nullptr;
}

void Fleet::Update(internal::WorkerState state, absl::Time now) {
  Member& member = members_[state.id()];
  if (member.state.incarnation() == state.incarnation() &&
      member.state.sequence() >= state.sequence()) {
    return;
  }
  member = {.state = std::move(state), .arrival = ++arrivals_, .heard = now};
}

void Fleet::DiscountPause(absl::Duration pause, absl::Time now) {
  for (auto& [id, member] : members_) member.heard = std::min(member.heard + pause, now);
}

void Fleet::Disconnect(const std::string& id, absl::Time now) {
  const auto member = members_.find(id);
  if (member != members_.end() && member->second.connected()) member->second.lost = now;
}

const Member* Fleet::Find(const std::string& id) const {
  const auto member = members_.find(id);
  return member == members_.end() ? nullptr : &member->second;
}

const Member* Fleet::FindConnected(const std::string& id) const {
  const Member* member = Find(id);
  return member != nullptr && member->connected() ? member : nullptr;
}

const internal::LoadTaskState* Fleet::LoadTaskOn(const std::string& id, uint64_t load) const {
  const Member* member = FindConnected(id);
  return member == nullptr ? nullptr : member->LoadTaskOf(load);
}

std::string Fleet::LabelOf(const std::string& id) const {
  const Member* member = Find(id);
  return Printable(member != nullptr ? member->state.label() : absl::StrCat("worker ", id));
}

}  // namespace weightlift
