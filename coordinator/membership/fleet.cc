#include "coordinator/membership/fleet.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace weightlift {

const internal::Part* Member::PartOf(uint64_t load) const {
  for (const internal::Part& part : state.parts()) {
    if (part.load() == load) return &part;
  }
  return nullptr;
}

const internal::Loan* Member::LoanTo(uint64_t load) const {
  for (const internal::Loan& loan : state.loans()) {
    if (loan.load() == load) return &loan;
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

void Fleet::Excuse(absl::Duration pause, absl::Time now) {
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

const internal::Part* Fleet::PartOn(const std::string& id, uint64_t load) const {
  const Member* member = FindConnected(id);
  return member == nullptr ? nullptr : member->PartOf(load);
}

std::string Fleet::LabelOf(const std::string& id) const {
  const Member* member = Find(id);
  return Printable(member != nullptr ? member->state.label() : absl::StrCat("worker ", id));
}

}  // namespace weightlift
