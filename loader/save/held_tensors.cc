#include "loader/save/held_tensors.h"

#include "base/machine.h"
#include "base/status.h"
#include "weightlift/internal/save.pb.h"

namespace weightlift {

absl::StatusOr<std::string> DescribeHeld(std::span<const LiveTensor> tensors, LiveStorage& live) {
  internal::HeldTensors held;
  for (const LiveTensor& tensor : tensors) {
    internal::HeldTensors::Tensor& out = *held.add_tensors();
    out.set_name(tensor.name);
    out.set_dtype(tensor.dtype);
    out.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
    out.set_keeps_dtype(tensor.keeps_dtype);
    for (const auto& [origin, view, mesh] : tensor.boxes) {
      if (view.bytes() == 0) continue;
      WL_ASSIGN_OR_RETURN(const uint64_t sample, view.Sample());
      internal::HeldTensors::Box& box = *out.add_boxes();
      box.mutable_origin()->Assign(origin.begin(), origin.end());
      box.mutable_shape()->Assign(view.shape.begin(), view.shape.end());
      box.set_offset(live.Add(view));
      box.set_sample(sample);
      box.set_mesh(mesh);
    }
  }
  held.set_bytes(live.bytes());
  held.set_machine(MachineId());
  return held.SerializeAsString();
}

}  // namespace weightlift
