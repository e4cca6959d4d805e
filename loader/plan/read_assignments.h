// Shards the reads of an exchange.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "loader/plan/exchange_plan.h"

namespace weightlift {

// One sender's blocks of one supply.
struct Duty {
  uint32_t supply = kStorageSupply;
  // For kStorageSupply a host of the load, else a host of the resident load.
  uint32_t sender = 0;
  // Rising and not empty. They may include blocks that nobody wants, but only of files that the
  // sender may read.
  std::vector<Range> runs;
};

struct Traffic {
  uint64_t storage_bytes = 0;
  uint64_t sent_bytes = 0;
  uint64_t received_bytes = 0;
};

struct Duties {
  std::vector<Duty> duties;
  // What comes of them if nothing goes wrong, by host of the load.
  std::vector<Traffic> traffic;
};

// Gives each block of each supply one sender. Senders get about the same bytes, in long runs, and
// a host that wants some of a block is preferred. For each file, `may_read` holds for some host.
Duties AssignDuties(const ExchangePlan& plan,
                    absl::FunctionRef<bool(uint32_t host, uint32_t file)> may_read);

}  // namespace weightlift
