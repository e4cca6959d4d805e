// DivideDevices, of device_spec.h.
#include <algorithm>
#include <cstddef>
#include <map>
#include <numeric>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/device/device_spec.h"

namespace weightlift {
namespace {

// Workers that see the same GPUs, in the job's order.
using Group = std::vector<size_t>;

std::set<std::string> Uuids(const DeviceOffer& offer) {
  std::set<std::string> uuids;
  for (const DeviceInfo& device : offer.devices) uuids.insert(device.uuid);
  return uuids;
}

// Adds `worker` to the group that sees its GPUs, or starts one.
absl::Status Join(const std::vector<DeviceOffer>& offers, size_t worker,
                  std::map<std::string, size_t>& group_of_gpu, std::vector<Group>& groups) {
  const std::set<std::string> uuids = Uuids(offers[worker]);
  if (uuids.size() != offers[worker].devices.size()) {
    return absl::FailedPreconditionError(
        absl::StrCat("worker ", worker, " sees one GPU twice; check CUDA_VISIBLE_DEVICES"));
  }
  for (const std::string& uuid : uuids) {
    const auto known = group_of_gpu.find(uuid);
    if (known == group_of_gpu.end()) continue;
    Group& group = groups[known->second];
    if (Uuids(offers[group.front()]) != uuids) {
      return absl::FailedPreconditionError(absl::StrCat(
          "workers ", group.front(), " and ", worker, " both see ", uuid,
          " but differ in their other GPUs; set CUDA_VISIBLE_DEVICES so that the workers of a "
          "machine see either the same GPUs or none in common"));
    }
    group.push_back(worker);
    return absl::OkStatus();
  }
  for (const std::string& uuid : uuids) group_of_gpu[uuid] = groups.size();
  groups.push_back({worker});
  return absl::OkStatus();
}

// How many GPUs go to each worker of `group` that named no count.
absl::StatusOr<size_t> EvenShare(const std::vector<DeviceOffer>& offers, const Group& group) {
  const size_t gpus = offers[group.front()].devices.size();
  size_t asked = 0;
  size_t sharers = 0;
  for (const size_t worker : group) {
    asked += offers[worker].count;
    if (offers[worker].count == 0) ++sharers;
  }
  if (group.size() == 1 && asked > gpus) {
    return absl::FailedPreconditionError(absl::StrCat("worker ", group.front(), " asks for ",
                                                      Count(asked, "GPU"), " but sees ", gpus,
                                                      "; pass --devices cuda to take those"));
  }
  const std::string situation =
      absl::StrCat("workers ", absl::StrJoin(group, ", "), " share ", Count(gpus, "GPU"));
  if (asked + sharers > gpus) {
    return absl::FailedPreconditionError(absl::StrCat(
        situation, " but need ", asked + sharers, "; start fewer workers on that machine",
        group.size() <= gpus ? absl::StrCat(", or pass --devices ", gpus / group.size(), "xcuda")
                             : ""));
  }
  if (sharers == 0) return 0;
  if ((gpus - asked) % sharers != 0) {
    return absl::FailedPreconditionError(absl::StrCat(
        situation, ", which they cannot divide evenly; start a number of workers that ", "divides ",
        gpus, ", or pass --devices ", gpus / group.size(), "xcuda to leave some GPUs unused"));
  }
  return (gpus - asked) / sharers;
}

}  // namespace

absl::StatusOr<std::vector<std::vector<int>>> DivideDevices(
    const std::vector<DeviceOffer>& offers) {
  std::vector<std::vector<int>> shares(offers.size());
  std::map<std::string, size_t> group_of_gpu;
  std::vector<Group> groups;
  for (size_t worker = 0; worker < offers.size(); ++worker) {
    const std::vector<DeviceInfo>& devices = offers[worker].devices;
    if (devices.empty() || offers[worker].count < 0) {
      return absl::FailedPreconditionError(absl::StrCat("worker ", worker, " has no device"));
    }
    if (devices.front().kind == DeviceKind::kCuda) {
      WL_RETURN_IF_ERROR(Join(offers, worker, group_of_gpu, groups));
    } else {
      shares[worker].resize(devices.size());
      std::iota(shares[worker].begin(), shares[worker].end(), 0);
    }
  }

  for (const Group& group : groups) {
    WL_ASSIGN_OR_RETURN(const size_t even_share, EvenShare(offers, group));
    // Workers may number the same GPUs differently, so the first one's order decides.
    auto next = offers[group.front()].devices.begin();
    for (const size_t worker : group) {
      const DeviceOffer& offer = offers[worker];
      const size_t count = offer.count > 0 ? offer.count : even_share;
      for (size_t i = 0; i < count; ++i, ++next) {
        const auto own = std::ranges::find(offer.devices, next->uuid, &DeviceInfo::uuid);
        shares[worker].push_back(static_cast<int>(own - offer.devices.begin()));
      }
    }
  }
  return shares;
}

std::vector<DeviceInfo> Pick(const std::vector<DeviceInfo>& devices,
                             const std::vector<int>& share) {
  std::vector<DeviceInfo> picked;
  picked.reserve(share.size());
  for (const int index : share) picked.push_back(devices[index]);
  return picked;
}

}  // namespace weightlift
