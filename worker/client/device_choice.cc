#include "worker/client/device_choice.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/device/cuda_device.h"

namespace weightlift {
namespace {

absl::StatusOr<DeviceInfo> Resolve(const DeviceChoice& choice,
                                   const std::vector<std::string>& worker_uuids) {
  WL_ASSIGN_OR_RETURN(const std::vector<DeviceInfo> gpus, ListCudaDevices());
  if (choice.number) {
    if (*choice.number < gpus.size()) return gpus[*choice.number];
    return absl::NotFoundError(absl::StrCat("there is no cuda:", *choice.number,
                                            ": this process sees ", Count(gpus.size(), "GPU")));
  }
  if (!choice.uuid.empty()) {
    for (const DeviceInfo& gpu : gpus) {
      if (absl::EqualsIgnoreCase(gpu.uuid, choice.uuid)) return gpu;
    }
    return absl::NotFoundError("this process does not see " + Printable(choice.uuid));
  }
  WL_ASSIGN_OR_RETURN(const std::optional<DeviceInfo> current, CurrentCudaDevice());
  if (current) return *current;
  // Ranks that share a machine all see its first GPU, but only one rank's worker has it.
  for (const DeviceInfo& gpu : gpus) {
    if (absl::c_linear_search(worker_uuids, gpu.uuid)) return gpu;
  }
  return absl::NotFoundError("this process sees none of them");
}

}  // namespace

absl::StatusOr<DeviceChoice> ParseDeviceChoice(std::string_view text) {
  if (text.empty()) return DeviceChoice{};
  // nvidia-smi writes a MIG instance's UUID with a prefix of its own. The driver gives bare bytes.
  if (absl::ConsumePrefix(&text, "GPU-") || absl::ConsumePrefix(&text, "MIG-")) {
    return DeviceChoice{.kind = DeviceKind::kCuda, .uuid = absl::StrCat("GPU-", text)};
  }
  for (const DeviceKind kind : {DeviceKind::kCpu, DeviceKind::kCuda}) {
    std::string_view rest = text;
    if (!absl::ConsumePrefix(&rest, DeviceKindName(kind))) continue;
    if (rest.empty()) return DeviceChoice{.kind = kind};
    uint32_t number = 0;
    if (absl::ConsumePrefix(&rest, ":") && absl::c_all_of(rest, absl::ascii_isdigit) &&
        absl::SimpleAtoi(rest, &number)) {
      return DeviceChoice{.kind = kind, .number = number};
    }
  }
  return absl::InvalidArgumentError(
      absl::StrCat("cannot use device ", Quote(text), ": write cuda:N, cpu:N or a GPU's UUID"));
}

absl::StatusOr<DeviceInfo> ChooseGpu(const DeviceChoice& choice,
                                     const std::vector<std::string>& worker_uuids) {
  absl::StatusOr<DeviceInfo> gpu = Resolve(choice, worker_uuids);
  if (gpu.ok() && absl::c_linear_search(worker_uuids, gpu->uuid)) return gpu;
  const absl::Status why =
      gpu.ok() ? absl::NotFoundError(absl::StrCat("this process's ", gpu->name, " is ", gpu->uuid))
               : gpu.status();
  return absl::Status(why.code(), absl::StrCat("the worker has ", Printable(ListSome(worker_uuids)),
                                               ", but ", why.message()));
}

}  // namespace weightlift
