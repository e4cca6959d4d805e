#include "loader/pipeline/staging_ring.h"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "base/status.h"

namespace weightlift {
namespace {

// A ring is kept only where this many more would fit, since admission counts it as taken.
constexpr uint64_t kRoomToKeep = 8;

// A ring between two loads, and the thread that frees it if no load comes.
class IdleRing {
 public:
  // Throws std::system_error, having freed the ring, if the thread cannot start.
  explicit IdleRing(std::unique_ptr<StagingRing> ring)
      : ring_(std::move(ring)), timer_([this](const std::stop_token& stop) { Expire(stop); }) {}

  // Null if it has expired.
  std::unique_ptr<StagingRing> Claim() {
    timer_.request_stop();
    timer_.join();
    return std::move(ring_);
  }

 private:
  void Expire(const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, stop, StagingRing::kIdleTime,
                                           [] { return false; });
    if (!stop.stop_requested()) ring_.reset();
  }

  std::unique_ptr<StagingRing> ring_;
  std::jthread timer_;
};

// The process's one idle ring. Only loads onto GPUs come here, and a forked child makes none.
std::atomic<IdleRing*> idle_ring = nullptr;

std::unique_ptr<IdleRing> SwapIdle(std::unique_ptr<IdleRing> next) {
  return std::unique_ptr<IdleRing>(idle_ring.exchange(next.release()));
}

// So that no thread of ours is in the CUDA driver while that shuts down.
void FreeIdleAtExit() {
  static const pid_t owner = getpid();
  [[maybe_unused]] static const int registered = std::atexit([] {
    if (getpid() == owner) StagingRing::FreeIdle();
  });
}

}  // namespace

StagingRing::StagingRing(Shape shape, HostMemory memory)
    : shape_(std::move(shape)), memory_(std::move(memory)), pins_(shape_.nodes.size()) {}

absl::StatusOr<StagingRing::Lease> StagingRing::Take(Shape shape, Fallbacks& fallbacks) {
  if (shape.kind == DeviceKind::kCuda) {
    const std::unique_ptr<IdleRing> idle = SwapIdle(nullptr);
    std::unique_ptr<StagingRing> ring = idle == nullptr ? nullptr : idle->Claim();
    if (ring != nullptr && ring->shape_ == shape) return Lease(ring.release());
  }
  WL_ASSIGN_OR_RETURN(HostMemory memory,
                      HostMemory::Allocate(shape.slot_bytes * shape.nodes.size(), fallbacks));
  return Lease(new StagingRing(std::move(shape), std::move(memory)));
}

void StagingRing::GiveBack::operator()(StagingRing* ring) const {
  std::unique_ptr<StagingRing> owned(ring);
  try {
    if (!owned->IsWorthKeeping()) return;
    FreeIdleAtExit();
    SwapIdle(std::make_unique<IdleRing>(std::move(owned)));
  } catch (const std::exception&) {
    return;  // With no thread or memory to spare, the ring is freed now.
  }
}

void StagingRing::FreeIdle() { SwapIdle(nullptr); }

bool StagingRing::IsWorthKeeping() const {
  if (refused_ || std::ranges::all_of(pins_, [](const auto& pin) { return pin == nullptr; })) {
    return false;
  }
  return std::ranges::all_of(HostMemoryPools(), [&](const MemoryPool& pool) {
    return pool.free_bytes >= kRoomToKeep * memory_.span().size();
  });
}

bool StagingRing::NeedsPin(size_t index) const {
  return shape_.kind == DeviceKind::kCuda && pins_[index] == nullptr && !refused_;
}

void StagingRing::PinSlot(size_t index, Device& device, Fallbacks& fallbacks) {
  pins_[index] = device.PinSource({slot(index), shape_.slot_bytes}, fallbacks);
  if (pins_[index] == nullptr) refused_ = true;
}

}  // namespace weightlift
