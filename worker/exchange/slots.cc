#include "worker/exchange/slots.h"

namespace weightlift {

SlotPool::SlotPool(const Port& port, std::span<std::byte> memory, uint64_t slot_bytes)
    : port_(port), mapping_(port.RetainMemory()), slot_bytes_(slot_bytes) {
  for (uint64_t end = memory.size(); end > 0; end -= slot_bytes) {
    free_.push_back(&memory[end - slot_bytes]);
  }
}

bool SlotPool::HasFree() {
  const std::scoped_lock lock(mutex_);
  return !free_.empty();
}

SlotPool::Slot SlotPool::Take(Track& track, const Activity& wait, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  if (free_.empty()) {
    const ScopedSpan scoped_span(track, wait);
    freed_.wait(lock, stop, [&] { return !free_.empty(); });
  }
  if (stop.stop_requested()) return nullptr;
  std::byte* slot = free_.back();
  free_.pop_back();
  lock.unlock();
  port_.MakeResident({slot, slot_bytes_});
  return {slot, [self = shared_from_this()](std::byte* freed) {
            const std::scoped_lock freeing(self->mutex_);
            self->free_.push_back(freed);
            self->freed_.notify_one();
          }};
}

}  // namespace weightlift
