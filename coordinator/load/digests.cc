#include "coordinator/load/digests.h"

#include <utility>

#include "absl/strings/escaping.h"
#include "base/units.h"

namespace weightlift {

Digests::Digests(Plan plan)
    : plan_(std::move(plan)),
      hashes_(plan_.FirstDevice(plan_.hosts().size() - 1) + plan_.hosts().back().devices) {}

absl::Status Digests::Set(uint32_t host, const std::string& hashes) {
  const size_t device_bytes = plan_.sharding().targets.size() * kDigestBytes;
  const uint32_t devices = plan_.hosts()[host].devices;
  if (hashes.size() != devices * device_bytes) {
    return absl::InternalError("it sent the wrong number of digests");
  }
  for (uint32_t i = 0; i < devices; ++i) {
    hashes_[plan_.FirstDevice(host) + i] = hashes.substr(i * device_bytes, device_bytes);
  }
  return absl::OkStatus();
}

void Digests::ForEach(absl::FunctionRef<bool(const v1::ShardReport&)> visit, Cursor& next) const {
  v1::ShardReport shard;
  for (; next.device < hashes_.size(); next = {.device = next.device + 1}) {
    while (next.target < plan_.sharding().targets.size()) {
      const uint32_t device = next.device;
      const uint32_t target = next.target++;
      const ShardSpec& spec = plan_.ShardSpecOf(target);
      if (!spec.IsOn(device)) continue;
      const Dims shape = spec.ShardOn(device).shape;
      shard.set_name(plan_.TensorOf(target).name);
      shard.set_global_device(device);
      shard.set_dtype(DTypeName(spec.dtype));
      shard.mutable_shape()->Assign(shape.begin(), shape.end());
      shard.set_sha256(absl::BytesToHexString(
          std::string_view(hashes_[device]).substr(target * kDigestBytes, kDigestBytes)));
      if (!visit(shard)) return;
    }
  }
}

}  // namespace weightlift
