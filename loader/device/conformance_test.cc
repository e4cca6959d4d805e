// What every Device must do. The GPU kit runs this same program on a real driver.
#include <array>
#include <cstring>
#include <optional>

#include "base/parallel.h"
#include "loader/device/conformance_fixture.h"

namespace weightlift {
namespace {

TEST_P(DeviceTest, DescribesItselfAndItsMemory) {
  EXPECT_EQ(device->info().name, infos[0].name);
  EXPECT_EQ(device->info().uuid, infos[0].uuid);
  EXPECT_EQ(region->address() % kPageBytes, 0U);
  WL_ASSERT_OK_AND_ASSIGN(const std::vector<MemoryPool> pools, device->Pools());
  ASSERT_FALSE(pools.empty());
  for (const MemoryPool& pool : pools) {
    EXPECT_NE(pool.key, "");
    EXPECT_NE(pool.description, "");
    EXPECT_GT(pool.free_bytes, kRegion);
  }
}

TEST_P(DeviceTest, OneCopySpansAllBuffers) {
  WL_ASSERT_OK(queue->Put(Whole()));
  WL_ASSERT_OK(Drain(*queue));
  EXPECT_TRUE(Holds(*device, region->address(), source, kRegion));
  EXPECT_TRUE(Holds(*device, region->address() + kBuffer - 3, source + kBuffer - 3, 7));
}

TEST_P(DeviceTest, PlanesLandInOrderAndTouchNothingElse) {
  Bytes expected(source, source + kRegion);
  WL_ASSERT_OK(queue->Put(Whole()));
  for (int i = 0; i < 300; ++i) {
    Plane plane = {.row_bytes = Between(1, i % 2 == 0 ? 9 : 5000), .rows = Between(1, 300)};
    plane.from_pitch = plane.row_bytes + Between(0, 1) * Between(1, 9000);
    plane.to_pitch = plane.row_bytes + Between(0, 1) * Between(1, 9000);
    const uint64_t last_from = kRegion - (plane.rows - 1) * plane.from_pitch - plane.row_bytes;
    const uint64_t last_to = kRegion - (plane.rows - 1) * plane.to_pitch - plane.row_bytes;
    // Some end on the very last byte, where a whole last pitch would not fit.
    const uint64_t offset = i % 10 == 0 ? last_to : Between(0, last_to);
    plane.from = source + (i % 7 == 0 ? last_from : Between(0, last_from));
    plane.to = region->address() + offset;
    WL_ASSERT_OK(queue->Put(plane)) << "plane " << i;
    for (uint64_t row = 0; row < plane.rows; ++row) {
      std::memcpy(&expected[offset + row * plane.to_pitch], plane.from + row * plane.from_pitch,
                  plane.row_bytes);
    }
  }
  WL_ASSERT_OK(Drain(*queue));
  EXPECT_TRUE(Holds(*device, region->address(), expected.data(), kRegion));
}

TEST_P(DeviceTest, RowsComeBackBehindWhatWasPutAndTouchNothingElse) {
  constexpr uint64_t kHalf = kRegion / 2;
  Bytes expected(source, source + kRegion);
  WL_ASSERT_OK(queue->Put({.from = source, .to = region->address(), .row_bytes = kHalf}));
  for (int i = 0; i < 100; ++i) {
    Readback back = {.row_bytes = Between(0, i % 2 == 0 ? 9 : 5000), .rows = Between(0, 200)};
    back.from_pitch = back.row_bytes + Between(0, 1) * Between(1, 9000);
    back.to_pitch = back.row_bytes + Between(0, 1) * Between(1, 9000);
    const uint64_t from = Between(0, kHalf - back.rows * back.from_pitch - 1);
    const uint64_t to = kHalf + Between(0, kHalf - back.rows * back.to_pitch - 1);
    back.from = region->address() + from;
    back.to = source + to;
    WL_ASSERT_OK(queue->Get(back)) << "readback " << i;
    for (uint64_t row = 0; row < back.rows; ++row) {
      std::memcpy(&expected[to + row * back.to_pitch], &expected[from + row * back.from_pitch],
                  back.row_bytes);
    }
  }
  WL_ASSERT_OK(Drain(*queue));
  EXPECT_EQ(std::memcmp(source, expected.data(), kRegion), 0);
}

TEST_P(DeviceTest, TakesMoreRowsThanSixteenBitsCount) {
  constexpr uint64_t kRows = 200'000;
  WL_ASSERT_OK(queue->Put({source, 3, region->address(), 1, 1, kRows}));
  WL_ASSERT_OK(Drain(*queue));
  Bytes expected(kRows);
  for (uint64_t row = 0; row < kRows; ++row) expected[row] = source[3 * row];
  EXPECT_TRUE(Holds(*device, region->address(), expected.data(), kRows));
}

TEST_P(DeviceTest, TakesPitchesAndOffsetsOverFourGiB) {
  constexpr uint64_t kPitch = 4 * kGiB + 5;
  WL_ASSERT_OK_AND_ASSIGN(const auto large, Allocate(*device, {2 * kGiB, 2 * kGiB, kBuffer}));
  WL_ASSERT_OK(queue->Put({source, 100, large->address(), kPitch, 100, 2}));
  WL_ASSERT_OK(Drain(*queue));
  EXPECT_TRUE(Holds(*device, large->address(), source, 100));
  EXPECT_TRUE(Holds(*device, large->address() + kPitch, source + 100, 100));
  WL_ASSERT_OK(queue->Get({large->address(), kPitch, source + 200, 100, 100, 2}));
  WL_ASSERT_OK(Drain(*queue));
  EXPECT_EQ(std::memcmp(source, source + 200, 200), 0);
}

TEST_P(DeviceTest, EmptyCopiesDoNothing) {
  WL_ASSERT_OK(queue->Put(Whole()));
  WL_ASSERT_OK(queue->Put({source + 1, 8, region->address(), 8, 4, 0}));
  WL_ASSERT_OK(queue->Put({source + 1, 8, region->address(), 8, 0, 4}));
  WL_ASSERT_OK(Drain(*queue));
  WL_EXPECT_OK(device->Read(region->address(), {}));
  EXPECT_TRUE(Holds(*device, region->address(), source, kRegion));
}

TEST_P(DeviceTest, SourceMayBeReusedOnceItsTicketIsDone) {
  constexpr uint64_t kSlot = 256 * kKiB;
  std::array<std::optional<CopyQueue::Ticket>, 3> tickets;
  Bytes expected(kRegion);
  for (uint64_t block = 0; block < kRegion / kSlot; ++block) {
    std::optional<CopyQueue::Ticket>& ticket = tickets[block % tickets.size()];
    if (ticket && block % 2 == 0) {
      WL_ASSERT_OK(queue->Wait(*ticket));
    }
    for (bool done = !ticket; !done;) {
      WL_ASSERT_OK_AND_ASSIGN(done, queue->IsDone(*ticket));
    }
    std::byte* slot = source + block % tickets.size() * kSlot;
    Randomise(slot, kSlot);
    std::memcpy(&expected[block * kSlot], slot, kSlot);
    WL_ASSERT_OK(
        queue->Put({.from = slot, .to = region->address() + block * kSlot, .row_bytes = kSlot}));
    WL_ASSERT_OK_AND_ASSIGN(ticket, queue->Mark());
  }
  WL_ASSERT_OK(Drain(*queue));
  EXPECT_TRUE(Holds(*device, region->address(), expected.data(), kRegion));
}

TEST_P(DeviceTest, LaterTicketCoversEarlierOnes) {
  WL_ASSERT_OK(queue->Put(Whole()));
  WL_ASSERT_OK_AND_ASSIGN(const CopyQueue::Ticket first, queue->Mark());
  WL_ASSERT_OK_AND_ASSIGN(const CopyQueue::Ticket second, queue->Mark());
  EXPECT_GT(second, first);
  WL_ASSERT_OK(queue->Wait(second));
  EXPECT_EQ(queue->IsDone(first), absl::StatusOr<bool>(true));
  WL_EXPECT_OK(queue->Wait(first));
}

TEST_P(DeviceTest, DestroyingAQueueWaitsForIt) {
  WL_ASSERT_OK(queue->Put(Whole()));
  queue.reset();
  EXPECT_TRUE(Holds(*device, region->address(), source, kRegion));
}

TEST_P(DeviceTest, OneSourceServesEveryDeviceFromManyThreads) {
  std::vector<std::unique_ptr<Device>> devices;
  for (const DeviceInfo& info : infos) {
    WL_ASSERT_OK_AND_ASSIGN(devices.emplace_back(), OpenDevice(info));
  }
  WL_EXPECT_OK(ParallelFor(2 * devices.size(), 4, [&](size_t i) -> absl::Status {
    Device& target = *devices[i / 2];
    WL_ASSIGN_OR_RETURN(const auto own, Allocate(target, {kBuffer}));
    WL_ASSIGN_OR_RETURN(const auto copies, target.NewQueue());
    WL_RETURN_IF_ERROR(
        copies->Put({.from = source + i, .to = own->address(), .row_bytes = kBuffer}));
    WL_RETURN_IF_ERROR(Drain(*copies));
    EXPECT_TRUE(Holds(target, own->address(), source + i, kBuffer));
    return absl::OkStatus();
  }));
}

TEST_P(DeviceTest, RefusesWhatCannotFitAndCarriesOn) {
  // More than a process can address, so that no overcommit setting grants it.
  const uint64_t too_much = device->info().kind == DeviceKind::kCpu ? kGiB * kGiB : 1024 * kGiB;
  for (const uint64_t bytes : {too_much, uint64_t{0} - kBuffer}) {
    EXPECT_THAT(Allocate(*device, {kBuffer, bytes}),
                IsError(absl::StatusCode::kResourceExhausted, device->info().name));
  }
  WL_ASSERT_OK(queue->Put(Whole()));
  WL_ASSERT_OK(Drain(*queue));
  EXPECT_TRUE(Holds(*device, region->address(), source, kRegion));
}

INSTANTIATE_TEST_SUITE_P(All, DeviceTest,
                         testing::Values(DeviceSetting{"Host", "2xcpu", false},
                                         DeviceSetting{"CudaPinned", "cuda", true},
                                         DeviceSetting{"CudaPageable", "cuda", false}),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace weightlift
