#include "cli/request.h"

#include <filesystem>
#include <string>

#include "absl/strings/str_cat.h"
#include "cli/console.h"
#include "coordinator/requests.h"
#include "loader/base/small_file.h"
#include "loader/base/status.h"
#include "loader/base/text.h"
#include "loader/layout/rules.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

absl::StatusOr<std::string> ReadLayoutFile(const std::string& path) {
  absl::StatusOr<std::string> text = ReadSmallFile(path);
  if (text.ok()) return text;
  return absl::InvalidArgumentError(
      absl::StrCat("the layout ", Quote(path), " is not replicate, fsdp or a readable rule file (",
                   text.status().message(), ")"));
}

}  // namespace

absl::StatusOr<v1::LoadSpec> SpecFrom(const Flags& flags) {
  v1::LoadSpec spec;
  spec.set_checkpoint(Printable(flags.checkpoint));
  spec.set_variant(Printable(flags.variant));
  spec.set_allow_trailing_bytes(flags.allow_trailing_bytes);
  spec.set_mesh(Printable(flags.mesh));
  spec.set_strategy(Printable(flags.strategy));
  spec.set_digest(flags.digest);
  if (flags.staging_bytes.has_value()) spec.set_staging_bytes(*flags.staging_bytes);
  if (flags.max_buffer_bytes.has_value()) spec.set_max_buffer_bytes(*flags.max_buffer_bytes);
  if (PresetLayout(flags.layout).has_value() || flags.layout == "tp") {
    spec.set_preset(flags.layout);
  } else {
    WL_ASSIGN_OR_RETURN(const std::string json, ReadLayoutFile(flags.layout));
    absl::StatusOr<v1::Layout> layout = ParseLayout(json);
    if (!layout.ok()) return Annotate(layout.status(), flags.layout);
    *spec.mutable_rules() = *std::move(layout);
  }
  WL_RETURN_IF_ERROR(CheckSpec(spec));
  return spec;
}

absl::StatusOr<std::string> NameFrom(const Flags& flags) {
  if (!flags.name.empty()) {
    WL_RETURN_IF_ERROR(CheckName("name", flags.name));
    return flags.name;
  }
  std::error_code ignored;
  std::filesystem::path path =
      std::filesystem::absolute(flags.checkpoint, ignored).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  std::string name = path.filename().string().substr(0, 128);
  for (char& c : name) {
    if (!CheckName("name", {&c, 1}).ok()) c = '_';
  }
  return name.empty() ? "model" : name;
}

std::vector<DeviceInfo> Pick(const std::vector<DeviceInfo>& devices,
                             const std::vector<int>& share) {
  std::vector<DeviceInfo> picked;
  picked.reserve(share.size());
  for (const int index : share) picked.push_back(devices[index]);
  return picked;
}

absl::StatusOr<DeviceSpec> DevicesFrom(const Flags& flags, bool aloud) {
  if (!flags.devices.empty()) return ParseDeviceSpec(flags.devices);
  WL_ASSIGN_OR_RETURN(DeviceSpec spec, DefaultDeviceSpec());
  if (aloud) {
    Say(spec.kind == DeviceKind::kCuda ? "using --devices cuda"
                                       : "no GPU found; using --devices cpu (host memory)");
  }
  return spec;
}

}  // namespace weightlift
