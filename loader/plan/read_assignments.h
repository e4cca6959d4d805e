// Decides which host reads and sends each block of an exchange.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "loader/plan/exchange_plan.h"

namespace weightlift {

// The blocks of one source id that one host is to read and send.
struct ReadAssignment {
  uint32_t source_id = kStorageSource;
  // For kStorageSource a host of the load, else a host of the resident load.
  uint32_t sender = 0;
  // Block numbers, as sorted ranges that are not empty. They may include blocks that nobody wants,
  // but only of files that the sender may read.
  std::vector<Range> runs;
  // The sender reads only its own bytes of these blocks, as do the other hosts that want any.
  bool for_itself = false;
  // About how much that is to read.
  uint64_t bytes = 0;
};

// The bytes that one host reads, sends and receives in an exchange.
struct Traffic {
  uint64_t storage_bytes = 0;
  uint64_t sent_bytes = 0;
  uint64_t received_bytes = 0;
  // What it would receive if it read nothing.
  uint64_t wanted_bytes = 0;
};

// All read assignments of an exchange.
struct ReadAssignments {
  std::vector<ReadAssignment> read_assignments;
  // The traffic that they cause if nothing goes wrong and nothing is relayed, by host of the load.
  std::vector<Traffic> traffic;
};

// Gives each block of each source id one sender. Senders get about the same bytes, in long runs,
// and a host that wants some of a block is preferred. A block of long runs that each go to one host
// is instead read by those hosts. The two functions below make exceptions. For each file,
// `may_read` holds for some host.
ReadAssignments AssignReads(const ExchangePlan& plan,
                            absl::FunctionRef<bool(uint32_t host, uint32_t file)> may_read);

// Whether each file had better have as few readers as can be, even where that makes bytes travel.
bool NeedsFewReaders(const Plan& plan);

// Each file gets one reader, which can then check it and cache it, if no host has to read more than
// so many times an equal share. 0 where nothing is gained.
double WholeFileSlack(const Plan& plan);

}  // namespace weightlift
