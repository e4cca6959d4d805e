// The answers to Get, Watch and List.
#pragma once

#include "absl/status/statusor.h"
#include "coordinator/coordinator.h"
#include "weightlift/v1/coordinator.pb.h"

namespace weightlift {

// Which load version 0 stands for.
enum class Prefer : uint8_t { kResident, kLatest };

// NOT_FOUND also for a version that was unloaded and is gone from its hosts.
absl::StatusOr<Coordinator::Ticket> FindModel(const Coordinator& coordinator,
                                              const v1::ModelRequest& request, Prefer prefer);

v1::ListResponse ListAll(const Coordinator& coordinator);

}  // namespace weightlift
