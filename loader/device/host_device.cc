#include "loader/device/host_device.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "loader/device/buffers.h"
#include "loader/device/host_memory.h"
#include "loader/device/shared_host_region.h"

namespace weightlift {
namespace {

std::byte* Pointer(Address address) { return reinterpret_cast<std::byte*>(address); }

// A Region of host memory that cannot be exported: private, or imported from another process.
class HostRegion final : public Region {
 public:
  explicit HostRegion(HostMemory memory) : memory_(std::move(memory)) {}

  Address address() const override { return reinterpret_cast<Address>(memory_.span().data()); }

  absl::StatusOr<std::vector<SharedBuffer>> Export(Access /*access*/) override {
    return NotShareable();
  }

 private:
  HostMemory memory_;
};

// A CopyQueue whose copies and casts run at once, on the calling thread.
class HostQueue final : public CopyQueue {
 public:
  absl::Status Put(const Plane& plane) override {
    if (plane.row_bytes == 0) return absl::OkStatus();
    for (uint64_t row = 0; row < plane.rows; ++row) {
      if (CastBytes(plane.cast, plane.from + row * plane.from_pitch, plane.row_bytes,
                    Pointer(plane.to + row * plane.to_pitch))) {
        overflowed_ = plane.label;
      }
    }
    return absl::OkStatus();
  }

  absl::Status Get(const Readback& readback) override {
    for (uint64_t row = 0; row < readback.rows; ++row) {
      std::copy_n(Pointer(readback.from + row * readback.from_pitch), readback.row_bytes,
                  readback.to + row * readback.to_pitch);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Ticket> Mark() override { return ++last_ticket_; }
  absl::StatusOr<bool> IsDone(Ticket /*ticket*/) override { return true; }
  absl::Status Wait(Ticket /*ticket*/) override { return absl::OkStatus(); }

  absl::StatusOr<std::optional<uint32_t>> Overflowed() override {
    return std::exchange(overflowed_, std::nullopt);
  }

 private:
  Ticket last_ticket_ = 0;
  std::optional<uint32_t> overflowed_;
};

// The Device of host memory.
class HostDevice final : public Device {
 public:
  explicit HostDevice(DeviceInfo info) : info_(std::move(info)) {}

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<std::vector<MemoryPool>> Pools() override { return HostMemoryPools(); }

  absl::StatusOr<std::unique_ptr<Region>> Allocate(std::span<const uint64_t> buffer_bytes,
                                                   Sharing sharing, Fallbacks& fallbacks) override {
    WL_ASSIGN_OR_RETURN(const uint64_t bytes, RegionBytes(info_, buffer_bytes));
    if (sharing == Sharing::kShareable) {
      auto region = NewSharedHostRegion(info_.name, buffer_bytes, bytes);
      if (!region.ok()) return Annotate(region.status(), info_.name);
      return region;
    }
    absl::StatusOr<HostMemory> memory = HostMemory::Allocate(bytes, fallbacks);
    if (!memory.ok()) return Annotate(memory.status(), info_.name);
    return std::make_unique<HostRegion>(*std::move(memory));
  }

  absl::StatusOr<std::unique_ptr<Region>> Import(std::span<const uint64_t> buffer_bytes,
                                                 Access access, NextDescriptor next) override {
    WL_ASSIGN_OR_RETURN(const uint64_t bytes, RegionBytes(info_, buffer_bytes));
    absl::StatusOr<HostMemory> memory = HostMemory::Reserve(bytes);
    if (!memory.ok()) return Annotate(memory.status(), info_.name);
    WL_RETURN_IF_ERROR(
        Annotate(MapSharedBuffers(memory->span(), buffer_bytes, access, next), info_.name));
    return std::make_unique<HostRegion>(*std::move(memory));
  }

  std::unique_ptr<Pin> PinSource(std::span<std::byte> /*memory*/,
                                 Fallbacks& /*fallbacks*/) override {
    return nullptr;
  }

  absl::StatusOr<std::unique_ptr<CopyQueue>> NewQueue() override {
    return std::make_unique<HostQueue>();
  }

  absl::Status Read(Address from, std::span<std::byte> into) override {
    std::copy_n(Pointer(from), into.size(), into.data());
    return absl::OkStatus();
  }

 private:
  DeviceInfo info_;
};

}  // namespace

std::unique_ptr<Device> NewHostDevice(DeviceInfo info) {
  return std::make_unique<HostDevice>(std::move(info));
}

}  // namespace weightlift
