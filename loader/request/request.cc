#include "loader/request/request.h"

#include <google/protobuf/json/json.h>
#include <utf8_validity.h>

#include <memory>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/fork_lock.h"
#include "base/limits.h"
#include "base/small_file.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/family/family.h"
#include "loader/family/precision.h"
#include "loader/layout/rules.h"
#include "loader/plan/spec.h"
#include "loader/plan/strategy.h"
#include "loader/request/layers.h"

namespace weightlift {

ScanOptions ScanOptionsOf(const v1::LoadSpec& spec) {
  return {.variant = spec.variant(),
          .allow_trailing_bytes = spec.allow_trailing_bytes(),
          .allow_unversioned = spec.allow_unversioned(),
          .files = spec.has_files() ? std::optional(spec.files()) : std::nullopt,
          .accept_doubt = spec.preset() == kFamilyPreset};
}

absl::Status SetLayout(const std::string& layout, v1::LoadSpec& spec) {
  if (PresetLayout(layout).has_value() || layout == kFamilyPreset) {
    spec.set_preset(layout);
    return absl::OkStatus();
  }
  const absl::StatusOr<std::string> json = ReadSmallFile(layout, kMaxLayoutBytes);
  if (IsOverLimit(json.status())) return Annotate(json.status(), Printable(layout));
  if (!json.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the layout ", Quote(layout), " is not replicate, fsdp, tp or a readable rule file (",
        json.status().message(), ")"));
  }
  absl::StatusOr<v1::Layout> rules = ParseLayout(*json);
  if (!rules.ok()) return Annotate(rules.status(), Printable(layout));
  *spec.mutable_rules() = *std::move(rules);
  return absl::OkStatus();
}

absl::StatusOr<HostShape> ImagineHost(const DeviceSpec& devices) {
  size_t count = devices.count > 0 ? devices.count : devices.ordinals.size();
  if (count == 0) {
    const absl::StatusOr<std::vector<DeviceInfo>> visible = ListDevices(devices);
    if (!visible.ok()) {
      return Annotate(visible.status(),
                      "to plan for other machines' GPUs, give their number, as "
                      "in --devices 8xcuda; here");
    }
    count = visible->size();
  }
  return HostShape{.kind = devices.kind, .devices = static_cast<uint32_t>(count)};
}

absl::StatusOr<v1::Layout> FamilyRulesFor(Storage& storage, const Scan& scan,
                                          const v1::LoadSpec& spec) {
  if (spec.preset() != kFamilyPreset) return v1::Layout();
  WL_ASSIGN_OR_RETURN(v1::Layout layout, FamilyLayout(storage, scan.checkpoint, scan.manifest));
  if (!scan.doubt.ok() && HasUnevenLayers(scan.manifest)) return scan.doubt;
  return layout;
}

absl::StatusOr<std::string> EmitLayout(Storage& storage, const std::string& checkpoint,
                                       const v1::LoadSpec& spec) {
  WL_ASSIGN_OR_RETURN(const Scan scan, ScanCheckpoint(storage, checkpoint, ScanOptionsOf(spec)));
  WL_ASSIGN_OR_RETURN(const v1::Layout family_rules, FamilyRulesFor(storage, scan, spec));
  WL_ASSIGN_OR_RETURN(const v1::Layout layout, LayoutOf(spec, family_rules));
  return FormatLayout(layout);
}

absl::StatusOr<v1::Report> DryRun(Storage& storage, const std::string& checkpoint,
                                  const v1::LoadSpec& spec, uint32_t hosts, HostShape shape) {
  WL_RETURN_IF_ERROR(CheckSpec(spec));
  if (hosts == 0) return absl::InvalidArgumentError("a job has at least one host");
  WL_RETURN_IF_ERROR(CheckLimit("the job", hosts, kMaxHosts, "hosts"));
  WL_ASSIGN_OR_RETURN(Scan scan, ScanCheckpoint(storage, checkpoint, ScanOptionsOf(spec)));
  WL_ASSIGN_OR_RETURN(const v1::Layout family_rules, FamilyRulesFor(storage, scan, spec));
  PlanOptions options;
  WL_ASSIGN_OR_RETURN(options.keep_f32,
                      NamesKeptInF32(storage, scan.checkpoint, scan.manifest, spec.dtype()));
  WL_ASSIGN_OR_RETURN(const Plan plan,
                      MakePlan(std::make_shared<const Manifest>(std::move(scan.manifest)), spec,
                               std::vector(hosts, shape), std::move(options), family_rules));
  WL_ASSIGN_OR_RETURN(v1::Report report, MeasurePlan(plan, scan.warnings));
  WL_RETURN_IF_ERROR(ImagineStrategy(plan, spec.strategy(), scan.shared, scan.cached, report));
  return report;
}

std::string ForProto(std::string_view name) {
  return utf8_range::IsStructurallyValid(name) ? std::string(name) : Printable(name);
}

std::string ToJson(const google::protobuf::Message& message) {
  const ForkLock protobuf_reflection;
  google::protobuf::json::PrintOptions options;
  options.preserve_proto_field_names = true;
  options.always_print_fields_with_no_presence = true;
  std::string json;
  CHECK_OK(google::protobuf::json::MessageToJsonString(message, &json, options));
  return Printable(json);  // Protobuf leaves some bidirectional controls as they are.
}

absl::Status ReadJson(std::string_view json, google::protobuf::Message& into) {
  const ForkLock protobuf_reflection;
  return google::protobuf::json::JsonStringToMessage(json, &into);
}

}  // namespace weightlift
