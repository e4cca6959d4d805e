#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/device/host_memory.h"

namespace weightlift {

// A copier that recovers stored bytes from devices, by running in reverse the planes (2D copies)
// that put them there. The copies are asynchronous. For one thread.
class Rebuilder {
 public:
  // `devices` outlive it.
  explicit Rebuilder(std::span<Device* const> devices)
      : devices_(devices), queues_(devices.size()) {}

  // Starts to fill `into`, which stands for the plane's source, from the plane's destination.
  absl::Status Start(uint32_t device, const Plane& plane, std::byte* into);

  // Returns when all that was started is in its place. Even after an error, no copy is in flight.
  absl::Status Finish();

 private:
  // Rows that arrive in the scratch without gaps, and are then cast back.
  struct Uncast {
    Cast cast;
    Readback arrival;
    std::byte* into = nullptr;
    uint64_t into_pitch = 0;
  };

  absl::Status Get(uint32_t device, const Readback& readback);
  absl::Status StartUncast(uint32_t device, Uncast piece);
  absl::Status Wait();

  const std::span<Device* const> devices_;
  // Allocated at the first cast.
  std::optional<HostMemory> scratch_;
  std::unique_ptr<Pin> pin_;
  uint64_t scratch_used_ = 0;
  std::vector<Uncast> uncasts_;
  // By device, made on first use. Last, since what is in flight writes to the scratch.
  std::vector<std::unique_ptr<CopyQueue>> queues_;
};

}  // namespace weightlift
