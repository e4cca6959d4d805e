// Moves an exchange's blocks from senders that are slow or stuck to those that are idle.
#pragma once

#include <cstdint>

#include "absl/time/time.h"
#include "coordinator/transfer/task_board.h"

namespace weightlift {

// A sender is stuck once it has finished no block for `timeout`. Each call tries a number of pairs
// that is linear in the senders; `turn` rises from call to call, so that all get their chance.
void StealWork(TaskBoard& board, absl::Duration timeout, uint64_t turn);

}  // namespace weightlift
