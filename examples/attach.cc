// Attaches to resident weights and lists this device's shards:
//
//   weightlift load MODEL_DIR -- bazel-bin/examples/attach
#include "worker/client/attach.h"

#include <iostream>

#include "absl/strings/str_join.h"
#include "base/text.h"

int main() {
  // The socket, name and version come from the environment. A trainer would pass
  // {.mode = weightlift::AttachMode::kOwn}.
  const absl::StatusOr<weightlift::Attachment> weights = weightlift::Attach();
  if (!weights.ok()) {
    std::cerr << weights.status().message() << '\n';
    return 1;
  }

  std::cout << weights->name() << " version " << weights->version() << " on " << weights->device()
            << ", device " << weights->global_device() << " of the mesh " << weights->mesh()
            << '\n';
  for (const weightlift::AttachedShard& shard : weights->shards()) {
    // shard.data is ready for a kernel, or for the CPU on host memory, while `weights` lives.
    std::cout << weightlift::Printable(shard.name) << ' ' << shard.dtype << " ["
              << absl::StrJoin(shard.shape, ", ") << "] at ["
              << absl::StrJoin(shard.global_offsets, ", ") << "] of ["
              << absl::StrJoin(shard.global_shape, ", ") << "], " << shard.bytes << " bytes at "
              << shard.data << '\n';
  }
  return 0;
}
