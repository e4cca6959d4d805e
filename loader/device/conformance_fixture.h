#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <random>
#include <vector>

#include "base/units.h"
#include "loader/device/device_spec.h"
#include "loader/device/host_memory.h"
#include "loader/device/stand_in/testing.h"

namespace weightlift {

// A test parameter: a value of --devices, and whether the source memory is pinned.
struct DeviceSetting {
  const char* name;
  const char* devices;
  bool pin;
};

// The fixture of the Device conformance suite. The first device has a region of three buffers and a
// queue, and there is a random source as large.
class DeviceTest : public testing::TestWithParam<DeviceSetting> {
 protected:
  using Bytes = std::vector<std::byte>;

  static constexpr uint64_t kBuffer = 2 * kMiB;
  static constexpr uint64_t kRegion = 4 * kBuffer;

  void SetUp() override {
    if (StandIn::IsLoaded()) stand_in.emplace();
    WL_ASSERT_OK_AND_ASSIGN(const DeviceSpec spec, ParseDeviceSpec(GetParam().devices));
    WL_ASSERT_OK_AND_ASSIGN(infos, ListDevices(spec));
    WL_ASSERT_OK_AND_ASSIGN(device, OpenDevice(infos.at(0)));
    WL_ASSERT_OK_AND_ASSIGN(region, Allocate(*device, {kBuffer, 2 * kBuffer, kBuffer}));
    WL_ASSERT_OK_AND_ASSIGN(memory, HostMemory::Allocate(kRegion, fallbacks));
    source = memory->span().data();
    Randomise(source, kRegion);
    if (GetParam().pin) {
      pin = device->PinSource(memory->span(), fallbacks);
      ASSERT_NE(pin, nullptr) << testing::PrintToString(fallbacks.notes());
    }
    WL_ASSERT_OK_AND_ASSIGN(queue, device->NewQueue());
  }

  void TearDown() override {
    queue.reset();
    pin.reset();
    region.reset();
    device.reset();
    if (stand_in) {
      EXPECT_THAT(stand_in->Finish().problems, testing::IsEmpty());
    }
  }

  absl::StatusOr<std::unique_ptr<Region>> Allocate(Device& on, const std::vector<uint64_t>& sizes) {
    return on.Allocate(sizes, Sharing::kPrivate, fallbacks);
  }

  void Randomise(std::byte* bytes, uint64_t count) {
    std::memcpy(bytes, RandomBytes(count, random()).data(), count);
  }

  uint64_t Between(uint64_t low, uint64_t high) { return low + random() % (high - low + 1); }

  static absl::Status Drain(CopyQueue& copies) {
    WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket ticket, copies.Mark());
    return copies.Wait(ticket);
  }

  static testing::AssertionResult Holds(Device& on, Address address, const std::byte* expected,
                                        uint64_t count) {
    Bytes actual(count);
    const absl::Status status = on.Read(address, actual);
    if (!status.ok()) return testing::AssertionFailure() << status;
    if (std::memcmp(actual.data(), expected, count) == 0) return testing::AssertionSuccess();
    return testing::AssertionFailure()
           << on.info().name << " differs first at byte "
           << std::mismatch(actual.begin(), actual.end(), expected).first - actual.begin();
  }

  Plane Whole() const { return {.from = source, .to = region->address(), .row_bytes = kRegion}; }

  std::optional<StandIn> stand_in;
  std::mt19937_64 random{1};
  Fallbacks fallbacks;
  std::vector<DeviceInfo> infos;
  std::unique_ptr<Device> device;
  std::unique_ptr<Region> region;
  std::optional<HostMemory> memory;
  std::byte* source = nullptr;
  std::unique_ptr<Pin> pin;
  std::unique_ptr<CopyQueue> queue;
};

}  // namespace weightlift
