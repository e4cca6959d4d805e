#include "cli/request.h"

#include <fcntl.h>

#include <cerrno>
#include <string>

#include "absl/strings/str_cat.h"
#include "cli/console.h"
#include "loader/base/descriptor.h"
#include "loader/base/status.h"
#include "loader/base/text.h"
#include "loader/layout/rules.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

constexpr size_t kMaxLayoutBytes = 16 * kMiB;

// Not through Storage, since this may be a pipe.
absl::StatusOr<std::string> ReadLayoutFile(const std::string& path) {
  const Descriptor fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::string chunk(64 * kKiB, '\0');
  while (fd.valid() && text.size() <= kMaxLayoutBytes) {
    const ssize_t got = read(fd.get(), chunk.data(), chunk.size());
    if (got == 0) return text;
    if (got < 0) break;
    text.append(chunk, 0, got);
  }
  const std::string why = text.size() > kMaxLayoutBytes
                              ? absl::StrCat("it is over ", FormatBytes(kMaxLayoutBytes))
                              : ErrnoText(errno);
  return absl::InvalidArgumentError(absl::StrCat(
      "the layout ", Quote(path), " is not replicate, fsdp or a readable rule file (", why, ")"));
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
