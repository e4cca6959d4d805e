// A program written for the first release. Only add to it.
#include <iostream>

#include "worker/client/attach.h"

int main() {
  using weightlift::AttachMode;
  if (weightlift::AttachOptions{}.mode != AttachMode::kRead || !weightlift::Attach().ok()) return 1;
  absl::StatusOr<weightlift::Attachment> attached =
      weightlift::Attach({.socket = "",
                          .name = "m",
                          .version = 1,
                          .mode = AttachMode::kOwn,
                          .device = "cpu:1",
                          .timeout = absl::Seconds(60)});
  if (!attached.ok()) return 1;
  const weightlift::Attachment weights = *std::move(attached);
  std::cout << weights.name() << ' ' << weights.version() << ' ' << weights.device() << " ["
            << weights.uuid() << "] " << weights.global_device() << ' ' << weights.mesh() << ' '
            << weights.shards().size() << '\n';
  const weightlift::AttachedShard& shard = *weights.Find("head");
  const weightlift::AttachedBox& box = shard.boxes[0];
  std::cout << shard.name << ' ' << shard.dtype << ' ' << shard.bytes << ' '
            << *static_cast<float*>(shard.data);
  for (const std::span<const uint64_t> dims :
       {shard.shape, shard.global_shape, shard.global_offsets, box.global_offsets,
        box.local_offsets, box.shape}) {
    std::cout << ' ' << dims[0] << ',' << dims[1];
  }
  std::cout << '\n';
}
