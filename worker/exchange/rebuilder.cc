#include "worker/exchange/rebuilder.h"

#include <algorithm>

#include "base/status.h"

namespace weightlift {
namespace {

constexpr uint64_t kUncastScratchBytes = 2 * kMiB;

}  // namespace

absl::Status Rebuilder::Start(uint32_t device, const Plane& plane, std::byte* into) {
  if (plane.cast.none()) {
    return Get(device,
               {plane.to, plane.to_pitch, into, plane.from_pitch, plane.row_bytes, plane.rows});
  }
  // A piece is several whole rows, or part of one.
  const Cast back{.from = plane.cast.to, .to = plane.cast.from};
  const uint64_t held_bytes = plane.cast.ResultBytes(plane.row_bytes);
  const uint64_t width = std::min(held_bytes, kUncastScratchBytes);
  for (uint64_t offset = 0; offset < held_bytes; offset += width) {
    const uint64_t bytes = std::min(width, held_bytes - offset);
    const uint64_t height = kUncastScratchBytes / width;
    for (uint64_t row = 0; row < plane.rows; row += height) {
      WL_RETURN_IF_ERROR(
          StartUncast(device, {.cast = back,
                               .arrival = {.from = plane.to + row * plane.to_pitch + offset,
                                           .from_pitch = plane.to_pitch,
                                           .to_pitch = bytes,
                                           .row_bytes = bytes,
                                           .rows = std::min(height, plane.rows - row)},
                               .into = into + row * plane.from_pitch + back.ResultBytes(offset),
                               .into_pitch = plane.from_pitch}));
    }
  }
  return absl::OkStatus();
}

absl::Status Rebuilder::StartUncast(uint32_t device, Uncast piece) {
  if (!scratch_.has_value()) {
    Fallbacks unreported;  // The exchange's staging is refused for the same reasons.
    WL_ASSIGN_OR_RETURN(scratch_, HostMemory::Allocate(kUncastScratchBytes, unreported));
    pin_ = devices_[device]->PinSource(scratch_->span(), unreported);
  }
  const uint64_t bytes = piece.arrival.rows * piece.arrival.row_bytes;
  if (scratch_used_ + bytes > kUncastScratchBytes) WL_RETURN_IF_ERROR(Finish());
  piece.arrival.to = &scratch_->span()[scratch_used_];
  scratch_used_ += bytes;
  uncasts_.push_back(piece);
  return Get(device, piece.arrival);
}

absl::Status Rebuilder::Get(uint32_t device, const Readback& readback) {
  if (queues_[device] == nullptr) {
    WL_ASSIGN_OR_RETURN(queues_[device], devices_[device]->NewQueue());
  }
  return queues_[device]->Get(readback);
}

absl::Status Rebuilder::Wait() {
  for (const std::unique_ptr<CopyQueue>& queue : queues_) {
    if (queue == nullptr) continue;
    WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket ticket, queue->Mark());
    WL_RETURN_IF_ERROR(queue->Wait(ticket));
  }
  return absl::OkStatus();
}

absl::Status Rebuilder::Finish() {
  absl::Status status = Wait();
  if (!status.ok()) {
    for (std::unique_ptr<CopyQueue>& queue : queues_) queue = nullptr;
    uncasts_.clear();
  }
  for (const auto& [cast, arrival, into, into_pitch] : uncasts_) {
    for (uint64_t row = 0; row < arrival.rows; ++row) {
      CastBytes(cast, arrival.to + row * arrival.to_pitch, arrival.row_bytes,
                into + row * into_pitch);
    }
  }
  uncasts_.clear();
  scratch_used_ = 0;
  return status;
}

}  // namespace weightlift
