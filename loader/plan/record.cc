#include "loader/plan/record.h"

#include <utility>
#include <vector>

#include "base/status.h"
#include "loader/layout/boxes.h"
#include "loader/plan/spec.h"

namespace weightlift {

PlanOptions OptionsOf(const internal::LoadRecord& record) {
  PlanOptions options{.callers_memory = record.memory() != internal::LoadRecord::BUFFERS,
                      .keep_f32 = {record.keep_f32().begin(), record.keep_f32().end()},
                      .tensor_by_tensor = record.memory() == internal::LoadRecord::STREAM};
  if (record.has_selection()) {
    const auto& tensors = record.selection().tensors();
    options.selection.emplace(tensors.begin(), tensors.end());
  }
  return options;
}

absl::StatusOr<Plan> PlanOfRecord(std::shared_ptr<const Manifest> manifest,
                                  const internal::LoadRecord& record) {
  PlanOptions options = OptionsOf(record);
  std::vector<HostShape> shapes;
  uint64_t devices = 0;
  for (uint32_t index = 0; const internal::LoadRecord::Host& host : record.hosts()) {
    if (!record.has_only_host() || index == record.only_host()) {
      shapes.push_back({host.cuda() ? DeviceKind::kCuda : DeviceKind::kCpu, host.devices()});
    } else {
      (index < record.only_host() ? options.devices_before : options.devices_after) +=
          host.devices();
    }
    devices += host.devices();
    ++index;
  }
  const v1::LoadSpec& spec = record.request().spec();
  if (!record.has_boxes()) {
    return MakePlan(std::move(manifest), spec, std::move(shapes), std::move(options),
                    record.family_rules());
  }
  WL_RETURN_IF_ERROR(CheckSpec(spec));
  WL_ASSIGN_OR_RETURN(Sharding sharding, ApplyBoxes(*manifest, record.boxes(), devices));
  return Plan::Create(std::move(manifest), std::move(sharding), std::move(shapes),
                      OptionsOf(spec, std::move(options)));
}

absl::StatusOr<std::optional<Resident>> ResidentOf(
    std::shared_ptr<const Manifest> manifest, const internal::ResidentSourceSpec& resident_source) {
  if (!resident_source.has_record()) return std::nullopt;
  if (resident_source.serves_size() != resident_source.record().hosts_size()) {
    return absl::InvalidArgumentError("the source peers do not match the resident load's hosts");
  }
  WL_ASSIGN_OR_RETURN(const Plan plan, PlanOfRecord(std::move(manifest), resident_source.record()));
  return Resident{.sharding = plan.sharding(),
                  .hosts = plan.hosts(),
                  .serves = {resident_source.serves().begin(), resident_source.serves().end()},
                  .overflowed = resident_source.record().overflowed()};
}

}  // namespace weightlift
