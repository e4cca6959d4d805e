#include "loader/device/device_spec.h"

#include <optional>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/device/cuda_device.h"
#include "loader/device/host_device.h"

namespace weightlift {
namespace {

// Far more than any host has, and few enough that a typo exhausts nothing.
constexpr int kMaxDevices = 1024;

// Digits only: no sign and no spaces.
std::optional<int> Number(std::string_view text) {
  int number = 0;
  if (!absl::c_all_of(text, absl::ascii_isdigit) || !absl::SimpleAtoi(text, &number)) {
    return std::nullopt;
  }
  return number;
}

}  // namespace

absl::StatusOr<DeviceSpec> ParseDeviceSpec(std::string_view text) {
  const auto refuse = [text](std::string_view why) {
    return absl::InvalidArgumentError(absl::StrCat("cannot use devices ", Quote(text), ": ", why));
  };
  constexpr std::string_view kForms = "write cuda, cuda:0,2, 8xcuda, cpu or 4xcpu";
  if (text == "cpu") return DeviceSpec{.kind = DeviceKind::kCpu, .count = 1};
  if (text == "cuda") return DeviceSpec{.kind = DeviceKind::kCuda};

  std::string_view rest = text;
  if (absl::ConsumePrefix(&rest, "cuda:")) {
    DeviceSpec spec = {.kind = DeviceKind::kCuda};
    for (const std::string_view word : absl::StrSplit(rest, ',')) {
      const std::optional<int> ordinal = Number(word);
      if (!ordinal) return refuse(kForms);
      if (absl::c_linear_search(spec.ordinals, *ordinal)) {
        return refuse(absl::StrCat("GPU ", *ordinal, " is named twice"));
      }
      spec.ordinals.push_back(*ordinal);
    }
    return spec;
  }

  const bool cuda = absl::ConsumeSuffix(&rest, "xcuda");
  if (!cuda && !absl::ConsumeSuffix(&rest, "xcpu")) return refuse(kForms);
  const std::optional<int> count = Number(rest);
  if (!count || *count < 1 || *count > kMaxDevices) {
    return refuse(absl::StrCat("the count must be from 1 to ", kMaxDevices));
  }
  return DeviceSpec{.kind = cuda ? DeviceKind::kCuda : DeviceKind::kCpu, .count = *count};
}

absl::StatusOr<DeviceSpec> DefaultDeviceSpec() {
  const absl::Status status = ListCudaDevices().status();
  if (status.ok()) return DeviceSpec{.kind = DeviceKind::kCuda};
  if (absl::IsNotFound(status)) return DeviceSpec{.kind = DeviceKind::kCpu, .count = 1};
  return absl::Status(status.code(),
                      absl::StrCat(status.message(), "; for host memory, pass --devices cpu"));
}

absl::StatusOr<std::vector<DeviceInfo>> ListDevices(const DeviceSpec& spec) {
  std::vector<DeviceInfo> devices;
  if (spec.kind == DeviceKind::kCpu) {
    devices.reserve(spec.count);
    for (int i = 0; i < spec.count; ++i) {
      devices.push_back({.kind = DeviceKind::kCpu, .name = absl::StrCat("cpu:", i)});
    }
    return devices;
  }

  absl::StatusOr<std::vector<DeviceInfo>> visible = ListCudaDevices();
  if (!visible.ok()) return Annotate(visible.status(), "cannot use cuda devices");
  if (spec.ordinals.empty()) return visible;
  for (const int ordinal : spec.ordinals) {
    if (std::cmp_greater_equal(ordinal, visible->size())) {
      return absl::NotFoundError(absl::StrCat("there is no cuda:", ordinal, ": this process sees ",
                                              Count(visible->size(), "GPU"), ", numbered from 0"));
    }
    devices.push_back((*visible)[ordinal]);
  }
  return devices;
}

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const DeviceInfo& info) {
  if (info.kind == DeviceKind::kCuda) return OpenCudaDevice(info);
  return NewHostDevice(info);
}

}  // namespace weightlift
