#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <stop_token>
#include <vector>

#include "loader/diagnosis/recorder.h"
#include "transport/transport.h"

namespace weightlift {

// A pool of staging memory in equal slots. Thread-safe, and owned by shared_ptr.
class SlotPool : public std::enable_shared_from_this<SlotPool> {
 public:
  // The slot is free again when its last copy is gone.
  using Slot = std::shared_ptr<std::byte>;

  // `memory` is some of the port's outbound memory, which the slots keep mapped. Take uses the
  // port.
  SlotPool(const Port& port, std::span<std::byte> memory, uint64_t slot_bytes);

  // Waits for a free slot, and records any wait on `track`. Null once `stop` is requested.
  Slot Take(Track& track, const Activity& wait, const std::stop_token& stop);

  bool HasFree();

 private:
  const Port& port_;
  const std::shared_ptr<void> mapping_;
  const uint64_t slot_bytes_;
  std::mutex mutex_;
  std::condition_variable_any freed_;
  std::vector<std::byte*> free_;  // A stack, so that few are ever touched while all goes quickly.
};

}  // namespace weightlift
