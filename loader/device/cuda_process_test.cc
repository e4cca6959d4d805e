// The CUDA back end inside a program that forks, captures graphs, faults or ends.
#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <optional>

#include "base/units.h"
#include "loader/device/device_spec.h"
#include "loader/device/host_memory.h"
#include "loader/device/stand_in/testing.h"

namespace weightlift {
namespace {

class CudaProcessTest : public testing::Test {
 protected:
  static constexpr uint64_t kBytes = 2 * kMiB;

  // Opens a GPU and allocates a region on it.
  absl::Status Start(StandIn::Variables variables) {
    stand_in.emplace(std::move(variables));
    WL_ASSIGN_OR_RETURN(const auto infos, ListDevices({.kind = DeviceKind::kCuda}));
    WL_ASSIGN_OR_RETURN(device, OpenDevice(infos[0]));
    WL_ASSIGN_OR_RETURN(region, device->Allocate({&kBytes, 1}, Sharing::kPrivate, fallbacks));
    return absl::OkStatus();
  }

  std::string WarningsOfFreeing() {
    testing::internal::CaptureStderr();
    region.reset();
    device.reset();
    return testing::internal::GetCapturedStderr();
  }

  std::optional<StandIn> stand_in;
  Fallbacks fallbacks;
  std::unique_ptr<Device> device;
  std::unique_ptr<Region> region;
};

TEST_F(CudaProcessTest, AStickyFaultAsksForARestartAndIsNotEchoed) {
  WL_ASSERT_OK(Start({{"STAND_IN_CUDA_FAIL", "cuMemGetInfo:1:700"}}));
  EXPECT_THAT(device->Pools(), IsError(absl::StatusCode::kInternal, "until it is restarted"));
  EXPECT_THAT(device->NewQueue(), IsError(absl::StatusCode::kInternal, "ILLEGAL_ADDRESS"));
  EXPECT_EQ(WarningsOfFreeing(), "");
}

TEST_F(CudaProcessTest, RunningOutOfMemoryHidesNoLaterWarning) {
  WL_ASSERT_OK(Start({{"STAND_IN_CUDA_FAIL", "cuMemRelease"}}));
  const uint64_t too_much = 9 * kGiB;
  EXPECT_THAT(device->Allocate({&too_much, 1}, Sharing::kPrivate, fallbacks),
              IsError(absl::StatusCode::kResourceExhausted, "cuMemCreate"));
  EXPECT_THAT(WarningsOfFreeing(), testing::HasSubstr("cuMemRelease failed"));
}

TEST_F(CudaProcessTest, FreeingAfterTheDriverHasShutDownIsQuiet) {
  WL_ASSERT_OK(Start({{"STAND_IN_CUDA_FAIL", "cuCtxSynchronize:1:4"}}));
  EXPECT_EQ(WarningsOfFreeing(), "");
  EXPECT_EQ(stand_in->Finish().injected, 1);
}

TEST_F(CudaProcessTest, KeepsMemoryWhoseKernelsCannotBeWaitedFor) {
  const std::string invalidated =
      "cuCtxSynchronize:0:" + std::to_string(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  for (const StandIn::Variables& cause : {StandIn::Variables{{"STAND_IN_CUDA_CAPTURING", "1"}},
                                          {{"STAND_IN_CUDA_FAIL", invalidated}}}) {
    WL_ASSERT_OK(Start(cause));
    EXPECT_THAT(WarningsOfFreeing(), testing::HasSubstr("keeping 2.00 MiB"));
    EXPECT_FALSE(stand_in->Finish().calls.contains("cuMemUnmap"));
  }
}

TEST_F(CudaProcessTest, NamesTheComputeModeThatKeepsItOut) {
  EXPECT_THAT(Start({{"STAND_IN_CUDA_COMPUTE_MODE", "2"}}),
              IsError(absl::StatusCode::kInternal, "compute mode admits no process"));
  EXPECT_THAT(Start({{"STAND_IN_CUDA_COMPUTE_MODE", "3"}}),
              IsError(absl::StatusCode::kInternal, "compute mode admits one process"));
}

TEST_F(CudaProcessTest, MemoryCanGoToANetworkCardWhereTheGpuAllows) {
  for (const int can : {0, 1}) {
    WL_ASSERT_OK(Start({{"STAND_IN_CUDA_CAN_RDMA", std::to_string(can)}}));
    EXPECT_EQ(WarningsOfFreeing(), "");
    EXPECT_EQ(stand_in->Finish().rdma_allocations, can);
  }
}

TEST_F(CudaProcessTest, APeerThatIsRefusedAccessIsNamed) {
  WL_ASSERT_OK(Start({{"STAND_IN_CUDA_OUT_OF_PEERS", "2"}}));
  EXPECT_THAT(fallbacks.notes(), testing::ElementsAre(testing::HasSubstr(
                                     "kernels of cuda:2 cannot use the weights on cuda:0")));
}

TEST_F(CudaProcessTest, AForkedChildIsToldToBeSpawned) {
  WL_ASSERT_OK(Start({}));
  const auto list = [] { CHECK_OK(ListDevices({.kind = DeviceKind::kCuda})); };
  EXPECT_DEATH(list(), "spawn it instead");
}

TEST_F(CudaProcessTest, AForkedChildSharesNoPinnedPage) {
  WL_ASSERT_OK(Start({}));
  WL_ASSERT_OK_AND_ASSIGN(const HostMemory memory, HostMemory::Allocate(kBytes, fallbacks));
  const auto look = [&] { _exit(msync(memory.span().data(), kBytes, MS_ASYNC) == 0 ? 1 : 0); };
  std::unique_ptr<Pin> pin = device->PinSource(memory.span(), fallbacks);
  EXPECT_EXIT(look(), testing::ExitedWithCode(0), "");
  pin.reset();
  EXPECT_EXIT(look(), testing::ExitedWithCode(1), "");
}

}  // namespace
}  // namespace weightlift
