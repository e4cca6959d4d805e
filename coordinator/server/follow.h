// Waiting on a load for a client.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "coordinator/server/coordinator_runtime.h"

namespace weightlift {

// Whether the client has gone away. The load goes on regardless.
using IsGone = absl::FunctionRef<bool()>;

// Sends a load's events as coordinator.proto describes, and returns its result. `send` is called
// outside the lock, so a client that does not read holds up only itself.
absl::Status StreamLoad(CoordinatorRuntime& runtime, Coordinator::Ticket ticket, IsGone is_gone,
                        absl::FunctionRef<bool(const v1::LoadEvent&)> send);

// The model, with its report, once it is resident or has ended.
absl::StatusOr<v1::Model> AwaitEnd(CoordinatorRuntime& runtime, const Coordinator::Ticket& ticket,
                                   IsGone is_gone);

}  // namespace weightlift
