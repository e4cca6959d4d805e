#include "loader/plan/spec.h"

#include <bit>
#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/limits.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/checkpoint/messages.h"
#include "loader/layout/apply.h"
#include "loader/layout/rules.h"
#include "loader/layout/select.h"
#include "loader/plan/host_plan.h"
#include "loader/storage/address.h"

namespace weightlift {
namespace {

// For measuring a plan's hosts.
constexpr uint64_t kHostsPerThread = 32;
constexpr int kMostThreads = 16;

// So that a report stays within the size of message that gRPC clients take by default.
constexpr size_t kMaxListedTensors = 4096;

}  // namespace

absl::StatusOr<v1::Layout> LayoutOf(const v1::LoadSpec& spec, const v1::Layout& family_rules) {
  if (spec.has_rules()) return spec.rules();
  if (spec.preset() == kFamilyPreset) return family_rules;
  if (auto preset = PresetLayout(spec.preset().empty() ? "replicate" : spec.preset())) {
    return *std::move(preset);
  }
  return absl::InvalidArgumentError(absl::StrCat("there is no built-in layout ",
                                                 Quote(spec.preset()),
                                                 "; use replicate, fsdp, tp or a rule file"));
}

absl::Status CheckSpec(const v1::LoadSpec& spec) {
  if (spec.checkpoint().empty()) return absl::InvalidArgumentError("no checkpoint is named");
  if (const std::string shown = WithoutSecrets(spec.checkpoint()); shown != spec.checkpoint()) {
    return Refusal("the address of ", Printable(shown),
                   " has a query or a password, which a coordinator may not "
                   "get; give the workers credentials, or load it without the service");
  }
  if (const std::string& strategy = spec.strategy();
      !strategy.empty() && strategy != "auto" && strategy != "local" && strategy != "exchange") {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no strategy ", Quote(strategy), "; use auto, local or exchange"));
  }
  if (spec.has_staging_bytes() && spec.staging_bytes() < kPageBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("--staging-bytes must be at least ", FormatBytes(kPageBytes)));
  }
  if (spec.has_alignment() &&
      (!std::has_single_bit(spec.alignment()) || spec.alignment() > kPageBytes)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--alignment must be a power of two up to ", kPageBytes));
  }
  WL_RETURN_IF_ERROR(ParseCastType(spec.dtype()).status());
  if (!spec.select().empty()) WL_RETURN_IF_ERROR(CheckSelectPattern(spec.select()));
  WL_ASSIGN_OR_RETURN(const v1::Layout layout, LayoutOf(spec, {}));
  return CheckLayout(layout);
}

PlanOptions OptionsOf(const v1::LoadSpec& spec, PlanOptions options) {
  if (spec.has_staging_bytes()) options.staging_bytes = spec.staging_bytes();
  if (spec.has_max_buffer_bytes()) options.max_buffer_bytes = spec.max_buffer_bytes();
  if (spec.has_alignment()) options.host_alignment = spec.alignment();
  options.allow_overflow = spec.allow_overflow();
  options.verify = !spec.no_verify();
  options.cache = spec.cache();
  options.rationed_readers = SchemeOf(spec.checkpoint()) == "hf";
  return options;
}

absl::StatusOr<Plan> MakePlan(std::shared_ptr<const Manifest> manifest, const v1::LoadSpec& spec,
                              std::vector<HostShape> hosts, PlanOptions options,
                              const v1::Layout& family_rules) {
  WL_RETURN_IF_ERROR(CheckSpec(spec));
  uint64_t devices = uint64_t{options.devices_before} + options.devices_after;
  for (const HostShape& host : hosts) devices += host.devices;
  if (devices == 0) return Refusal("the job has no devices");
  WL_RETURN_IF_ERROR(CheckLimit("the job", devices, kMaxDevices, "devices"));
  WL_ASSIGN_OR_RETURN(const v1::Layout layout, LayoutOf(spec, family_rules));
  if (spec.preset() == kFamilyPreset && layout.rules().empty()) {
    return absl::InternalError(
        "the scan gave no rules for the model's family; upgrade the workers");
  }
  WL_ASSIGN_OR_RETURN(const std::optional<DType> dtype, ParseCastType(spec.dtype()));
  WL_ASSIGN_OR_RETURN(Sharding sharding, ApplyLayout(*manifest, layout, spec.mesh(), devices,
                                                     {dtype, options.keep_f32}, spec.preset()));
  if (!spec.select().empty())
    WL_RETURN_IF_ERROR(SelectByPattern(*manifest, spec.select(), sharding));
  if (options.selection.has_value()) SelectByIndex(*options.selection, sharding);
  options.exact_reads = !spec.select().empty() || options.selection.has_value();
  return Plan::Create(std::move(manifest), std::move(sharding), std::move(hosts),
                      OptionsOf(spec, std::move(options)));
}

absl::StatusOr<v1::Report> MeasurePlan(const Plan& plan,
                                       const std::vector<std::string>& scan_warnings) {
  const Sharding& sharding = plan.sharding();
  v1::Report report;
  report.set_strategy("local");
  report.set_checkpoint_bytes(plan.manifest().bytes());
  report.set_files(plan.manifest().files().size());
  report.set_tensors(sharding.targets.size());
  report.set_skipped_tensors(sharding.skipped);
  report.set_mesh(sharding.mesh);
  for (const uint32_t target : sharding.kept_f32 | std::views::take(kMaxListedTensors)) {
    report.add_kept_f32_tensors(plan.TensorOf(target).name);
  }
  for (const std::string& warning : scan_warnings) report.add_warnings(Printable(warning));
  for (const std::string& warning : sharding.warnings) report.add_warnings(warning);

  const size_t hosts = plan.hosts().size();
  while (std::cmp_less(report.hosts_size(), hosts)) report.add_hosts();
  const int threads =
      std::min({UsableCores(), static_cast<int>(CeilDiv(hosts, kHostsPerThread)), kMostThreads});
  WL_RETURN_IF_ERROR(ParallelFor(hosts, threads, [&](size_t index) -> absl::Status {
    WL_ASSIGN_OR_RETURN(const HostPlan measured, HostPlan::Create(plan, index));
    v1::HostReport& host = *report.mutable_hosts(static_cast<int>(index));
    host.set_storage_bytes(measured.storage_bytes());
    host.set_staging_bytes(measured.staging().bytes());
    for (const DeviceNeeds& needs : measured.devices()) {
      const int local = host.devices_size();
      v1::DeviceReport& device = *host.add_devices();
      device.set_global_device(measured.first_device() + local);
      device.set_name(absl::StrCat(DeviceKindName(measured.kind()), ":", local));
      device.set_bytes(needs.bytes);
      device.set_weight_bytes(needs.weight_bytes);
      device.set_scratch_bytes(needs.scratch_bytes);
      device.mutable_buffers()->Assign(needs.buffers.begin(), needs.buffers.end());
    }
    return absl::OkStatus();
  }));
  return report;
}

std::string OverflowWarning(const std::vector<std::string>& names) {
  return absl::StrCat("the cast made finite values infinite, at least in ", QuoteSome(names),
                      "; use a dtype with a wider range");
}

v1::Error ToError(const absl::Status& status) {
  v1::Error error;
  error.set_code(status.raw_code());
  error.set_message(Printable(status.message()));
  return error;
}

absl::Status FromError(const v1::Error& error) {
  return {static_cast<absl::StatusCode>(error.code()), error.message()};
}

}  // namespace weightlift
