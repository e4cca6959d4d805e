// The order of workers, and which of them a load takes.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/membership/fleet.h"
#include "weightlift/v1/load.pb.h"

namespace weightlift {

// By host index, then by id, with numbers in ids compared as numbers: w2 comes before w10.
std::vector<const Member*> InOrder(const Fleet& fleet);

// The workers that a load is to run on, or a description of those that are missing.
struct HostChoice {
  // In the job's order, all connected. Empty while any is missing.
  std::vector<std::string> workers;
  // The missing ones, for messages: "host 2, host 5".
  std::string missing;
};

// The workers that the request lists. Or else, if any worker has a host index, those with the
// indexes from 0 up; or else the first in order.
HostChoice ChooseHosts(const v1::LoadRequest& request, const Fleet& fleet);

// FAILED_PRECONDITION if two of these workers have the same GPU.
absl::Status CheckGpusDistinct(const std::vector<std::string>& workers, const Fleet& fleet);

}  // namespace weightlift
