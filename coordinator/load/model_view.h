// The coordinator's state as clients see it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/load/registry.h"
#include "coordinator/membership/fleet.h"
#include "weightlift/v1/load.pb.h"

namespace weightlift {

// Whether every host is connected and reports its load task committed. Readiness is never stored,
// only worked out from the hosts' latest states.
bool IsWhole(const Load& load, const Fleet& fleet);

// Why the load is not whole: "worker w1 has lost its part".
std::string DescribeDefects(const Load& load, const Fleet& fleet);

// Whether the version is loading, or may hold memory.
bool IsListed(const LoadEntry& entry, const Fleet& fleet);

v1::Model::State StateOf(const Load& load, const Fleet& fleet);

v1::Model ViewOf(const LoadEntry& entry, const Fleet& fleet);
v1::Model ViewWithReport(const LoadEntry& entry, const Fleet& fleet);

// What to tell the client of a load that is over: OK only if it is ready.
absl::Status ResultOf(const v1::Model& model);

absl::Status NoSuchModel(const std::string& name, uint64_t version = 0);

}  // namespace weightlift
