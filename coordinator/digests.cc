#include "coordinator/digests.h"

#include <utility>

#include "absl/strings/escaping.h"

namespace weightlift {
namespace {

constexpr size_t kSha256Bytes = 32;

}  // namespace

Digests::Digests(Plan plan)
    : plan_(std::move(plan)),
      hashes_(plan_.FirstDevice(plan_.hosts().size() - 1) + plan_.hosts().back().devices) {}

absl::Status Digests::Set(uint32_t host, const std::string& hashes) {
  const size_t device_bytes = plan_.sharding().targets.size() * kSha256Bytes;
  const uint32_t devices = plan_.hosts()[host].devices;
  if (hashes.size() != devices * device_bytes) {
    return absl::InternalError("it sent the wrong number of digests");
  }
  for (uint32_t i = 0; i < devices; ++i) {
    hashes_[plan_.FirstDevice(host) + i] = hashes.substr(i * device_bytes, device_bytes);
  }
  return absl::OkStatus();
}

v1::ShardReport Digests::operator[](size_t index) const {
  const uint32_t device = index / plan_.sharding().targets.size();
  const uint32_t target = index % plan_.sharding().targets.size();
  const StoredTensor& tensor = plan_.TensorOf(target);
  const Dims shape = plan_.CutOf(target).ShardOn(device).shape;
  v1::ShardReport shard;
  shard.set_name(tensor.name);
  shard.set_global_device(device);
  shard.set_dtype(DTypeName(tensor.dtype));
  shard.mutable_shape()->Assign(shape.begin(), shape.end());
  shard.set_sha256(absl::BytesToHexString(
      std::string_view(hashes_[device]).substr(target * kSha256Bytes, kSha256Bytes)));
  return shard;
}

}  // namespace weightlift
