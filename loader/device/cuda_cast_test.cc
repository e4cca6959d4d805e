// What casts take of a GPU, which only the stand-in driver can tell.
#include <array>

#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/units.h"
#include "loader/device/device_spec.h"
#include "loader/device/stand_in/testing.h"

namespace weightlift {
namespace {

constexpr uint64_t kRegionBytes = 2 * kMiB;
constexpr size_t kQueues = 3;
constexpr Cast kNarrow = {Float::kF32, Float::kBF16};

// Puts two planes on each of several queues, each from a thread of its own.
absl::Status PutOnQueues(Cast cast) {
  WL_ASSIGN_OR_RETURN(const auto infos, ListDevices({.kind = DeviceKind::kCuda}));
  WL_ASSIGN_OR_RETURN(const auto device, OpenDevice(infos[0]));
  Fallbacks fallbacks;
  WL_ASSIGN_OR_RETURN(const auto region,
                      device->Allocate({&kRegionBytes, 1}, Sharing::kShareable, fallbacks));
  const std::array<std::byte, 8> source{};
  return ParallelFor(kQueues, kQueues, [&](size_t i) -> absl::Status {
    WL_ASSIGN_OR_RETURN(const auto queue, device->NewQueue());
    const Plane plane = {
        .from = source.data(), .to = region->address() + 8 * i, .row_bytes = 8, .cast = cast};
    WL_RETURN_IF_ERROR(queue->Put(plane));
    WL_RETURN_IF_ERROR(queue->Put(plane));
    WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket ticket, queue->Mark());
    WL_RETURN_IF_ERROR(queue->Wait(ticket));
    return queue->Overflowed().status();
  });
}

TEST(CudaCastTest, TakesNothingWithoutACast) {
  StandIn stand_in;
  WL_ASSERT_OK(PutOnQueues({}));
  StandInLog log = stand_in.Finish();
  EXPECT_EQ(log.calls["cuModuleLoadData"], 0);
  EXPECT_EQ(log.calls["cuMemcpyDtoHAsync"], 0);
  EXPECT_EQ(log.calls["cuMemCreate"], 1);
}

TEST(CudaCastTest, TakesOneModuleADeviceAndOneScratchAQueue) {
  StandIn stand_in;
  WL_ASSERT_OK(PutOnQueues(kNarrow));
  StandInLog log = stand_in.Finish();
  EXPECT_THAT(log.problems, testing::IsEmpty());
  EXPECT_EQ(log.calls["cuModuleLoadData"], 1);
  EXPECT_EQ(log.calls["cuMemCreate"], 1 + int{kQueues});
  EXPECT_EQ(log.calls["cuCtxSynchronize"], 0);
}

TEST(CudaCastTest, GoesOnWhileTheProgramCapturesAGraph) {
  StandIn stand_in(StandIn::Variables{{"STAND_IN_CUDA_CAPTURING", "1"}});
  WL_EXPECT_OK(PutOnQueues(kNarrow));
  EXPECT_THAT(stand_in.Finish().problems, testing::IsEmpty());
}

TEST(CudaCastTest, SaysWhenTheScratchDoesNotFit) {
  StandIn stand_in(StandIn::Variables{{"STAND_IN_CUDA_MEMORY", absl::StrCat(kRegionBytes)}});
  EXPECT_THAT(PutOnQueues(kNarrow), IsError(absl::StatusCode::kResourceExhausted,
                                            "cuda:0: allocating 2.00 MiB of scratch memory"));
  EXPECT_THAT(stand_in.Finish().problems, testing::IsEmpty());
}

}  // namespace
}  // namespace weightlift
