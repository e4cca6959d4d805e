#include "worker/load/description.h"

#include <optional>
#include <vector>

#include "google/protobuf/arena.h"
#include "weightlift/v1/attach.pb.h"

namespace weightlift {
namespace {

void Assign(const Dims& dims, google::protobuf::RepeatedField<uint64_t>* field) {
  field->Assign(dims.begin(), dims.end());
}

void DescribeShardSpec(const ShardSpec& spec, uint32_t global_device,
                       v1::AttachResponse::Form& form) {
  const Shard shard = spec.ShardOn(global_device);
  form.set_dtype(DTypeName(spec.dtype));
  form.set_bytes(spec.BytesOf(shard));
  Assign(shard.shape, form.mutable_shape());
  Assign(spec.shape, form.mutable_global_shape());
  Assign(spec.OriginOn(global_device), form.mutable_global_offsets());
  for (const Fill& fill : shard.fills) {
    v1::AttachResponse::Box& box = *form.add_boxes();
    Assign(fill.from, box.mutable_global_offsets());
    Assign(fill.to, box.mutable_local_offsets());
    Assign(fill.extent, box.mutable_shape());
  }
}

}  // namespace

std::string DescribeDevice(const HostPlan& host, const Placement& placement, uint32_t device) {
  const Sharding& sharding = host.plan().sharding();
  google::protobuf::Arena arena;
  auto& response = *google::protobuf::Arena::Create<v1::AttachResponse>(&arena);
  response.set_local_device(device);
  response.set_global_device(host.first_device() + device);
  response.set_mesh(sharding.mesh);
  std::vector<std::optional<uint32_t>> forms(sharding.shard_specs.size());
  for (size_t spec = 0; spec < forms.size(); ++spec) {
    if (!sharding.shard_specs[spec].IsOn(response.global_device())) continue;
    forms[spec] = response.forms_size();
    DescribeShardSpec(sharding.shard_specs[spec], response.global_device(), *response.add_forms());
  }
  for (uint32_t target = 0; target < sharding.targets.size(); ++target) {
    const std::optional<uint32_t> form = forms[sharding.targets[target].spec];
    if (!form.has_value()) continue;
    v1::AttachResponse::Shard& shard = *response.add_shards();
    shard.set_name(host.plan().TensorOf(target).name);
    shard.set_form(*form);
    shard.set_offset(placement.Offset(target, device));
  }
  return response.SerializeAsString();
}

}  // namespace weightlift
