#include "cli/request.h"

#include <filesystem>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/console.h"
#include "coordinator/load/requests.h"
#include "loader/plan/spec.h"
#include "loader/request/request.h"
#include "loader/storage/address.h"

namespace weightlift {

absl::StatusOr<v1::LoadSpec> SpecFrom(const Flags& flags) {
  std::string checkpoint = flags.checkpoint;
  if (!flags.coordinator.empty()) {
    // The workers' current folders are not this one.
    if (std::error_code ignored; !checkpoint.empty() && !IsAddress(checkpoint)) {
      checkpoint = std::filesystem::absolute(checkpoint, ignored).string();
    }
    if (ForProto(checkpoint) != checkpoint) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the path ", Quote(checkpoint),
          " is not UTF-8, which a coordinator needs; rename it, or give a link to it"));
    }
  }
  v1::LoadSpec spec;
  spec.set_checkpoint(ForProto(checkpoint));
  spec.set_variant(ForProto(flags.variant));
  spec.set_allow_trailing_bytes(flags.allow_trailing_bytes);
  spec.set_allow_unversioned(flags.allow_unversioned);
  if (flags.files.has_value()) spec.set_files(*flags.files);
  spec.set_allow_overflow(flags.allow_overflow);
  spec.set_no_verify(flags.no_verify);
  spec.set_cache(flags.cache);
  spec.set_select(ForProto(flags.select));
  spec.set_mesh(ForProto(flags.mesh));
  spec.set_strategy(Printable(flags.strategy));
  spec.set_dtype(Printable(flags.dtype));
  spec.set_digest(flags.digest);
  spec.set_trace(!flags.trace.empty());
  if (flags.staging_bytes.has_value()) spec.set_staging_bytes(*flags.staging_bytes);
  if (flags.max_buffer_bytes.has_value()) spec.set_max_buffer_bytes(*flags.max_buffer_bytes);
  if (flags.alignment.has_value()) spec.set_alignment(*flags.alignment);
  WL_RETURN_IF_ERROR(SetLayout(flags.layout, spec));
  WL_RETURN_IF_ERROR(CheckSpec(spec));
  return spec;
}

absl::StatusOr<std::string> NameFrom(const Flags& flags) {
  if (!flags.name.empty()) {
    WL_RETURN_IF_ERROR(CheckName("name", flags.name));
    return flags.name;
  }
  return DefaultName(flags.checkpoint);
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
