// Takes weights that a weightlift worker keeps resident, without a copy. See docs/attach.md.
//
//   absl::StatusOr<weightlift::Attachment> weights = weightlift::Attach();
//   if (!weights.ok()) return weights.status();
//   const weightlift::AttachedShard* head = weights->Find("lm_head.weight");
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace weightlift {

enum class AttachMode : uint8_t {
  // Shared with other readers. Writing crashes on host memory and faults on a GPU.
  kRead,
  // Exclusive and writable. The weights are reloaded for whoever attaches next.
  kOwn,
};

// The arguments of Attach: which worker, model, version and device, and in which mode.
struct AttachOptions {
  // The worker's socket. Empty: WEIGHTLIFT_SOCKET.
  std::string socket;
  // The model. Empty: WEIGHTLIFT_NAME.
  std::string name;
  // 0 is the newest. Unset: as PinnedVersion says, or else the newest, unless other ranks could
  // have been given other weights. So let one rank ask for 0, and the others for its version().
  std::optional<uint64_t> version;
  AttachMode mode = AttachMode::kRead;
  // "cuda:N" as this process numbers its GPUs, "GPU-…" as nvidia-smi prints it, or "cpu:N" among
  // the worker's devices. Empty: the GPU of this thread's current CUDA context; with no context,
  // the first GPU of this process that the worker has; for a worker with host memory, "cpu:0".
  // "cuda" and "cpu" are as empty, but insist on that kind.
  std::string device;
  // Bounds the wait for the worker, which lasts a whole load if it has to reload.
  absl::Duration timeout = absl::InfiniteDuration();
  // Ends that wait, and withdraws the request.
  std::stop_token stop;
  // In place of `version`: wait until the worker has a version later than this, and take its
  // newest.
  std::optional<uint64_t> after;
};

// A box of the whole tensor, and its place in a shard. In elements.
struct AttachedBox {
  std::span<const uint64_t> global_offsets;
  std::span<const uint64_t> local_offsets;
  std::span<const uint64_t> shape;
};

// One device's part of a tensor: a contiguous, row-major array.
struct AttachedShard {
  std::string_view name;
  // As safetensors spells it: "BF16".
  std::string_view dtype;
  std::span<const uint64_t> shape;
  // The shape of the whole tensor.
  std::span<const uint64_t> global_shape;
  // Where the shard starts in the whole tensor. If it has several boxes, where the first does.
  std::span<const uint64_t> global_offsets;
  // They tile the shard: one, or several if the layout gives it segments, or none if it is empty.
  std::span<const AttachedBox> boxes;
  // A device pointer on a GPU. Null if the shard is empty.
  void* data = nullptr;
  uint64_t bytes = 0;
};

// One device's shards of one version of a model, and the lease on them. All that it hands out is
// valid until it is destroyed, even if it is moved, the model is unloaded or the worker dies.
// Thread-safe. Once moved from, it may only be destroyed or assigned to.
class Attachment {
 public:
  Attachment(Attachment&& other) noexcept;
  Attachment& operator=(Attachment&& other) noexcept;
  // Waits for the work in the GPU's primary context, unmaps the weights, then ends the lease.
  ~Attachment();

  // In file order.
  std::span<const AttachedShard> shards() const;
  // Null if there is none of that name.
  const AttachedShard* Find(std::string_view name) const;

  std::string_view name() const;
  uint64_t version() const;
  // Equal for loads of the same unchanged files in the same way. Unlike versions, it compares
  // between services and jobs.
  uint64_t weights_id() const;
  // "cpu:N", or "cuda:N" as this process numbers its GPUs.
  std::string_view device() const;
  // "GPU-…". Empty for host memory.
  std::string_view uuid() const;
  // The device's position in the mesh, in row-major order.
  uint32_t global_device() const;
  // Such as "dp=2,tp=4".
  std::string_view mesh() const;

 private:
  friend absl::StatusOr<Attachment> Attach(const AttachOptions& options);
  struct State;

  explicit Attachment(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// Touches CUDA only if the worker has GPUs, and leaves the current context as it was.
//
// INVALID_ARGUMENT     bad options
// NOT_FOUND            no such socket, model, version or device
// PERMISSION_DENIED    the socket is not open to this user
// FAILED_PRECONDITION  the mode conflicts with another program's, the weights cannot be
//                      reloaded, or no version is given and ranks could get different ones
// UNAVAILABLE          no worker listens, or it went away
// DEADLINE_EXCEEDED    the time limit passed
// CANCELLED            a stop was requested during the wait
// Any other code is a failure of the worker, the driver or the system.
absl::StatusOr<Attachment> Attach(const AttachOptions& options = {});

// The version that `options` give. Or else WEIGHTLIFT_VERSION, if the model is WEIGHTLIFT_NAME and
// the socket is no other than WEIGHTLIFT_SOCKET. INVALID_ARGUMENT if that is no number.
absl::StatusOr<std::optional<uint64_t>> PinnedVersion(const AttachOptions& options);

}  // namespace weightlift
