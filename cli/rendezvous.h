// How the ranks of a launch come to agree on what to load and who gets which devices.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/flags.h"
#include "loader/device/device.h"
#include "transport/mpi/group.h"
#include "weightlift/v1/load.pb.h"

namespace weightlift {

struct Assignment {
  v1::LoadSpec spec;
  std::string name;
  // This rank's own.
  std::vector<DeviceInfo> devices;
  // "rank 2 on node7".
  std::string label;
};

// All ranks call it, also those whose flags are wrong, and all get an error if any has one: the
// same error, so that one of them can print it.
absl::StatusOr<Assignment> Rendezvous(Group& group, const Flags& flags);

}  // namespace weightlift
