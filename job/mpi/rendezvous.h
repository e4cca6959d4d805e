// How the ranks of mpirun come to agree on what to load and who gets which devices.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/device/device_spec.h"
#include "transport/mpi/group.h"
#include "weightlift/v1/load.pb.h"

namespace weightlift {

// What one rank was asked to load.
struct Proposal {
  v1::LoadSpec spec;
  // The model's name, and whether that was made from the path.
  std::string name;
  bool name_is_default = false;
  DeviceSpec devices;
  bool devices_are_default = false;
};

// One rank's share of what all have agreed on.
struct Assignment {
  // It lists the ranks as its workers.
  v1::LoadRequest request;
  std::vector<DeviceInfo> devices;
  // "rank 2 on node7".
  std::string label;
};

// All ranks call these two, also those that have an error, and all get the error of the first that
// has one, so that one of them can print it.

absl::StatusOr<Assignment> Rendezvous(Group& group, const absl::StatusOr<Proposal>& proposal);

absl::Status Agree(Group& group, const absl::Status& own);

}  // namespace weightlift
