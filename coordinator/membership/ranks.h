// Which worker is each host of a load, and which hosts have none.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/membership/fleet.h"

namespace weightlift {

struct Seat {
  // Of a vacant seat, the one that had it last.
  std::string worker;
  uint64_t incarnation = 0;
  std::optional<uint32_t> host_index;
  // How many processes had it before.
  int predecessors = 0;

  // Why it is vacant, since when, and why the latest worker that might have taken it did not.
  absl::Status vacancy;
  absl::Time vacant_since;
  std::string refusal;

  internal::Command::ActionCase action = internal::Command::ACTION_NOT_SET;
  absl::Time commanded = absl::InfinitePast();
  // The last sign of progress.
  internal::Part::Phase phase = internal::Part::PHASE_UNSPECIFIED;
  uint64_t steps = 0;
  absl::Time progressed;
  // Its files have been checked, so it may stage.
  bool cleared = false;
  // What it measured.
  std::optional<v1::HostReport> staged;
  // Without an exchange.
  internal::Effort effort;

  bool vacant() const { return !vacancy.ok(); }
};

class Seats {
 public:
  // The fleet outlives this.
  Seats(const Fleet& fleet, uint64_t load) : fleet_(&fleet), load_(load) {}

  // Seats a worker as it is now. `host` is size() for a new seat.
  void Give(uint32_t host, const std::string& worker, absl::Time now);

  // Vacates the seat of a worker that has restarted or stays away, and gives it back to one that
  // returns. Returns the error of a part that has failed.
  absl::Status Watch(uint32_t host, absl::Duration reconnect, absl::Time now);

  uint32_t size() const { return seats_.size(); }
  Seat& operator[](uint32_t host) { return seats_[host]; }
  const Seat& operator[](uint32_t host) const { return seats_[host]; }
  auto begin() { return seats_.begin(); }
  auto end() { return seats_.end(); }
  auto begin() const { return seats_.begin(); }
  auto end() const { return seats_.end(); }

  uint32_t CountVacant() const;
  // "a replacement for worker w1 (it restarted during the load)". Empty if no seat is vacant.
  std::string DescribeVacancies() const;

  std::optional<uint32_t> HostOf(const std::string& worker) const;
  // Null unless the very process that was seated is connected.
  const Member* Occupant(uint32_t host) const;
  // As last reported, also by a worker that is away. Null if it has none.
  const internal::Part* PartOf(uint32_t host) const;
  internal::Part::Phase PhaseOf(uint32_t host) const;
  std::string LabelOf(uint32_t host) const { return fleet_->LabelOf(seats_[host].worker); }

 private:
  const Fleet* fleet_;
  uint64_t load_;
  std::vector<Seat> seats_;
  std::map<std::string, uint32_t> hosts_;  // By worker.
};

}  // namespace weightlift
