#include "coordinator/membership/ranks.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/plan/spec.h"

namespace weightlift {

using internal::Part;

void Seats::Give(uint32_t host, const std::string& worker, absl::Time now) {
  Seat seat{.worker = worker, .progressed = now};
  if (const Member* member = fleet_->Find(worker); member != nullptr) {
    seat.incarnation = member->state.incarnation();
    if (member->state.has_host_index()) seat.host_index = member->state.host_index();
  }
  if (host == size()) {
    seats_.emplace_back();
  } else {
    seat.predecessors = seats_[host].predecessors + 1;
    hosts_.erase(seats_[host].worker);
  }
  hosts_[worker] = host;
  seats_[host] = std::move(seat);
}

absl::Status Seats::Watch(uint32_t host, absl::Duration reconnect, absl::Time now) {
  Seat& seat = seats_[host];
  const Member& member = *fleet_->Find(seat.worker);
  const bool restarted = member.state.incarnation() != seat.incarnation;
  if (const Part* part = member.PartOf(load_); part != nullptr && !restarted) {
    WL_RETURN_IF_ERROR(FromError(part->error()));
    if (part->phase() >= Part::FAILED) return absl::AbortedError("it gave up its part");
    if (part->phase() != seat.phase || part->steps() != seat.steps) seat.progressed = now;
    seat.phase = part->phase();
    seat.steps = part->steps();
  }
  if (restarted || member.LostFor(now) > reconnect) {
    if (!seat.vacant()) seat.vacant_since = now;
    seat.vacancy = absl::AbortedError(restarted ? "it restarted during the load"
                                                : "its connection was lost during the load");
  } else if (seat.vacant() && member.connected()) {
    seat.vacancy = absl::OkStatus();
    seat.refusal.clear();
    seat.progressed = now;
  }
  return absl::OkStatus();
}

uint32_t Seats::CountVacant() const { return std::ranges::count_if(seats_, &Seat::vacant); }

std::string Seats::DescribeVacancies() const {
  std::vector<std::string> vacancies;
  for (const Seat& seat : seats_) {
    if (!seat.vacant()) continue;
    vacancies.push_back(absl::StrCat(fleet_->LabelOf(seat.worker), " (", seat.vacancy.message(),
                                     seat.refusal.empty() ? "" : "; ", seat.refusal, ")"));
  }
  return vacancies.empty() ? "" : absl::StrCat("a replacement for ", ListSome(vacancies));
}

std::optional<uint32_t> Seats::HostOf(const std::string& worker) const {
  const auto found = hosts_.find(worker);
  return found == hosts_.end() ? std::nullopt : std::optional(found->second);
}

const Member* Seats::Occupant(uint32_t host) const {
  const Member* member = fleet_->FindConnected(seats_[host].worker);
  return member != nullptr && member->state.incarnation() == seats_[host].incarnation ? member
                                                                                      : nullptr;
}

const Part* Seats::PartOf(uint32_t host) const {
  const Member* member = fleet_->Find(seats_[host].worker);
  return member == nullptr ? nullptr : member->PartOf(load_);
}

Part::Phase Seats::PhaseOf(uint32_t host) const {
  const Part* part = PartOf(host);
  return part == nullptr ? Part::PHASE_UNSPECIFIED : part->phase();
}

}  // namespace weightlift
