#include "loader/pipeline/staging_ring.h"

#include "base/units.h"
#include "loader/device/device_spec.h"
#include "loader/device/stand_in/testing.h"

namespace weightlift {
namespace {

// Copies from the first of the ring's slots, through a device that is closed again afterwards.
void LoadThroughRing(size_t slots, Fallbacks& fallbacks) {
  const auto device = OpenDevice(ListDevices({.kind = DeviceKind::kCuda}).value()[0]).value();
  const uint64_t bytes = 2 * kMiB;
  const auto region = device->Allocate({&bytes, 1}, Sharing::kPrivate, fallbacks).value();
  const StagingRing::Lease ring =
      StagingRing::Take({DeviceKind::kCuda, kPageBytes, std::vector<std::optional<int>>(slots)},
                        fallbacks)
          .value();
  if (ring->NeedsPin(0)) ring->PinSlot(0, *device, fallbacks);
  EXPECT_FALSE(ring->NeedsPin(0));
  WL_EXPECT_OK(device->NewQueue().value()->Put(
      {.from = ring->slot(0), .to = region->address(), .row_bytes = kPageBytes}));
}

TEST(StagingRing, PinsOnlyWhatIsUsedAndOnceForLoadsOfOneShape) {
  StandIn stand_in;
  Fallbacks fallbacks;
  for (const size_t slots : {4, 4, 4, 5}) LoadThroughRing(slots, fallbacks);
  StagingRing::FreeIdle();
  StandInLog log = stand_in.Finish();
  EXPECT_EQ(log.calls["cuMemHostRegister"], 2);
  EXPECT_EQ(log.pageable_copies, 0);
  EXPECT_THAT(log.problems, testing::IsEmpty());
}

TEST(StagingRing, ALoadAfterARefusalTriesAgain) {
  StandIn stand_in(StandIn::Variables{{"STAND_IN_CUDA_FAIL", "cuMemHostRegister:1"}});
  Fallbacks first;
  Fallbacks second;
  LoadThroughRing(4, first);
  LoadThroughRing(4, second);
  StagingRing::FreeIdle();
  EXPECT_THAT(first.notes(), testing::Contains(testing::HasSubstr("pinning refused")));
  EXPECT_THAT(second.notes(), testing::Not(testing::Contains(testing::HasSubstr("pinning"))));
  EXPECT_EQ(stand_in.Finish().pageable_copies, 1);
}

}  // namespace
}  // namespace weightlift
