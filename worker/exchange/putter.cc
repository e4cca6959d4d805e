#include "worker/exchange/putter.h"

#include <algorithm>

#include "base/status.h"
#include "loader/pipeline/pipeline.h"
#include "worker/exchange/checksum.h"
#include "worker/exchange/chunk_header.h"
#include "worker/exchange/payload.h"

namespace weightlift {
namespace {

// Into host memory, so much is checked and then copied while it is in the core's own cache.
constexpr uint64_t kCheckedSliceBytes = 256 * kKiB;

constexpr Activity kVerifyActivity{"verify", Cost::kCpu};

}  // namespace

absl::StatusOr<Putter::Result> Putter::Put(std::span<const BlockCopy> block_copies,
                                           Fragments payload, const std::optional<Label>& label) {
  const absl::StatusOr<bool> intact = Start(block_copies, payload, label);
  Result result{.intact = intact.value_or(false)};
  absl::Status status = intact.ok() ? Drain(result.overflowed) : intact.status();
  if (status.ok()) return result;
  std::ranges::fill(queues_, nullptr);
  return status;
}

absl::StatusOr<bool> Putter::Start(std::span<const BlockCopy> block_copies, Fragments payload,
                                   const std::optional<Label>& label) {
  const Payload source(payload);
  const uint64_t bytes = BytesOf(payload);
  const DeviceKind kind = weights_.plan().kind();
  const uint64_t step = label.has_value() && kind == DeviceKind::kCpu ? kCheckedSliceBytes : bytes;
  Checksum checksum;
  for (uint64_t at = 0; at < bytes; at += step) {
    const Range slice{at, std::min(at + step, bytes)};
    if (label.has_value()) {
      track_.Do(kVerifyActivity, slice.size(), [&] { source.AddTo(checksum, slice); });
      if (slice.end == bytes && !IsIntact(*label, checksum.value())) return false;
    }
    std::vector<BlockCopy> parts;
    uint64_t part_bytes = 0;
    for (const BlockCopy& block_copy : block_copies) {
      const Range hull = block_copy.copy.SourceHull();
      if (hull.begin >= slice.end || hull.end <= slice.begin) continue;
      Clip(block_copy.copy, slice, [&](StridedCopy part) {
        part_bytes += part.ResultBytes() * block_copy.want->devices.size();
        parts.push_back({block_copy.want, block_copy.target, std::move(part)});
      });
    }
    const ScopedSpan scoped_span(track_, CopyActivity(kind), part_bytes);
    for (const auto& [want, target, copy] : parts) {
      for (const uint32_t global_device : want->devices) {
        const uint32_t device = global_device - weights_.plan().first_device();
        if (queues_[device] == nullptr) {
          WL_ASSIGN_OR_RETURN(queues_[device], weights_.devices()[device]->NewQueue());
        }
        WL_RETURN_IF_ERROR(
            weights_.MakeResident({device, copy, target, want->view}, fallbacks_, progress_));
        WL_RETURN_IF_ERROR(source.Put(
            copy, target, weights_.ShardAddress(target, device, want->view), *queues_[device]));
      }
    }
  }
  return true;
}

absl::Status Putter::Drain(std::vector<uint32_t>& overflowed) {
  const ScopedSpan scoped_span(track_, kAwaitCopyActivity);
  for (const std::unique_ptr<CopyQueue>& queue : queues_) {
    if (queue == nullptr) continue;
    WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket ticket, queue->Mark());
    WL_RETURN_IF_ERROR(queue->Wait(ticket));
    WL_ASSIGN_OR_RETURN(const std::optional<uint32_t> target, queue->Overflowed());
    if (target.has_value()) overflowed.push_back(*target);
  }
  return absl::OkStatus();
}

}  // namespace weightlift
