// The two ways of keeping reads of LocalFiles in flight.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "loader/storage/storage.h"

namespace weightlift {

// An error, whose message is just the reason, if the system refuses io_uring.
absl::StatusOr<std::unique_ptr<ReadQueue>> NewUringQueue(int depth, Fallbacks& fallbacks);

// A queue of blocking reads, on a thread each.
std::unique_ptr<ReadQueue> NewThreadQueue(int depth, Fallbacks& fallbacks);

}  // namespace weightlift
