#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "loader/device/device.h"
#include "worker/client/attach.h"

namespace weightlift {
namespace v1 {
class AttachResponse;
}

// An index of the shards that a worker's response describes.
class ShardTable {
 public:
  // Checks that the buffers suit Device::Import, that every shard lies within them, and that its
  // shape, bytes and boxes agree. `response` outlives the table.
  static absl::StatusOr<ShardTable> Read(const v1::AttachResponse& response, DeviceKind kind);

  // Points the shards into the buffers, once those are mapped.
  void Locate(Address buffers);

  std::span<const AttachedShard> shards() const { return shards_; }
  const AttachedShard* Find(std::string_view name) const;

 private:
  const v1::AttachResponse* response_ = nullptr;
  // By form.
  std::vector<std::vector<AttachedBox>> boxes_;
  std::vector<AttachedShard> shards_;
  absl::flat_hash_map<std::string_view, uint32_t> by_name_;
};

}  // namespace weightlift
