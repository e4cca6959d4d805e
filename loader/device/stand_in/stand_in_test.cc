// The stand-in is only worth having if it catches mistakes, so these tests make them.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/descriptor.h"
#include "base/units.h"
#include "loader/device/cuda_driver.h"
#include "loader/device/stand_in/stand_in_fixture.h"

namespace weightlift {
namespace {

using testing::ElementsAre;

TEST_F(StandInTest, DeviceMemoryIsPoisonedAndOutOfTheHostsReach) {
  EXPECT_EQ(DeviceByte(0), kPoison);
  EXPECT_EQ(DeviceByte(kUnit - 1), kPoison);
  EXPECT_DEATH(*reinterpret_cast<volatile char*>(base) = 1, "");
}

TEST_F(StandInTest, PinnedSourceIsReadOnlyOnceWaitedFor) {
  host[0] = 1;
  Ok(cu.cuMemcpyHtoDAsync(base, host, 1, stream));
  Ok(cu.cuEventRecord(event, stream));
  Ok(cu.cuMemcpyHtoDAsync(base + 1, host, 1, stream));
  EXPECT_EQ(DeviceByte(0), kPoison);
  host[0] = 2;
  Ok(cu.cuEventSynchronize(event));
  EXPECT_EQ(DeviceByte(0), 2);
  EXPECT_EQ(DeviceByte(1), kPoison);
  Ok(cu.cuStreamSynchronize(stream));
  EXPECT_EQ(DeviceByte(1), 2);
}

TEST_F(StandInTest, PageableSourceIsReadAsLateAndCounted) {
  host[kPageBytes] = 1;
  Ok(cu.cuMemcpyHtoDAsync(base, host + kPageBytes, 1, stream));
  host[kPageBytes] = 2;
  EXPECT_EQ(DeviceByte(0), kPoison);
  Ok(cu.cuMemcpyDtoHAsync(host, base, 1, stream));
  EXPECT_EQ(host[0], 0);
  Ok(cu.cuStreamSynchronize(stream));
  EXPECT_EQ(host[0], 2);
  EXPECT_EQ(stand_in.Finish().pageable_copies, 1);
}

TEST_F(StandInTest, CatchesAForkedChild) {
  const auto use = [&] {
    const bool refused = cu.cuInit(0) == CUDA_ERROR_NOT_INITIALIZED &&
                         cu.cuMemRelease(handle) == CUDA_ERROR_NOT_INITIALIZED;
    _exit(refused ? 0 : 1);
  };
  EXPECT_EXIT(use(), testing::ExitedWithCode(0), "");
  expected.emplace_back("cuMemRelease: this process was forked");
}

TEST_F(StandInTest, PollingFinishesCopiesByDegrees) {
  for (int i = 0; i < 4; ++i) Ok(cu.cuMemcpyHtoDAsync(base + i, host, 1, stream));
  Ok(cu.cuEventRecord(event, stream));
  std::vector<int> arrived;
  while (arrived.size() < 10 && cu.cuEventQuery(event) == CUDA_ERROR_NOT_READY) {
    arrived.push_back(0);
    for (int i = 0; i < 4; ++i) arrived.back() += DeviceByte(i) == 0 ? 1 : 0;
  }
  EXPECT_THAT(arrived, ElementsAre(0, 2, 3, 4));
}

TEST_F(StandInTest, CatchesWrongContexts) {
  Enter(1);
  Caught(cu.cuMemcpyHtoDAsync(base, host, 1, stream), "stream belongs to another context");
  Caught(cu.cuMemcpyDtoH(host, base, 1), "no access");
  CUstream other = nullptr;
  Ok(cu.cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
  Caught(cu.cuEventRecord(event, other), "different contexts");
  Allow(1, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  Caught(cu.cuMemcpyHtoDAsync(base, host, 1, other), "pinned for another context");
  Caught(cu.cuDevicePrimaryCtxRelease(1), "the last release");
  Ok(cu.cuStreamDestroy(other));
  Ok(cu.cuDevicePrimaryCtxRelease(1));
  Caught(cu.cuEventCreate(&event, 0), "no context");
  Caught(cu.cuDevicePrimaryCtxRelease(1), "not retained");
  Ok(cu.cuCtxPopCurrent(nullptr));
  Ok(cu.cuCtxPopCurrent(nullptr));
  Caught(cu.cuMemcpyHtoDAsync(base, host, 1, stream), "no context");
  Caught(cu.cuCtxPopCurrent(nullptr), "no context");
}

TEST_F(StandInTest, CatchesCopiesOutOfBoundsOrWithoutAccess) {
  Caught(cu.cuMemcpyHtoDAsync(base - 1, host, 2, stream), "out of bounds");
  Caught(cu.cuMemcpyHtoDAsync(base + 3 * kUnit - 1, host, 2, stream), "out of bounds");
  Caught(cu.cuMemcpyHtoDAsync(base + kUnit - 1, host, 2, stream), "no access");
  Caught(cu.cuMemcpyHtoDAsync(base + 2 * kUnit, host, 1, stream), "not mapped");
  Caught(cu.cuMemcpyHtoDAsync(base, host + kPageBytes - 1, 2, stream), "over its registration");
  Caught(cu.cuMemcpyHtoDAsync(base, reinterpret_cast<void*>(base), 1, stream), "device memory");
  Allow(0, CU_MEM_ACCESS_FLAGS_PROT_READ);
  EXPECT_EQ(DeviceByte(0), kPoison);
  Caught(cu.cuMemcpyHtoDAsync(base, host, 1, stream), "no access");
}

TEST_F(StandInTest, CatchesBadPitches) {
  const auto copy = [&](uint64_t from_pitch, uint64_t to_pitch) {
    const CUDA_MEMCPY2D plane = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                                 .srcHost = host,
                                 .srcPitch = from_pitch,
                                 .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                 .dstDevice = base,
                                 .dstPitch = to_pitch,
                                 .WidthInBytes = 8,
                                 .Height = 2};
    return cu.cuMemcpy2DAsync(&plane, stream);
  };
  Ok(copy(kPageBytes - 8, kUnit - 8));
  Caught(copy(kPageBytes - 7, 8), "over its registration");
  Caught(copy(8, kUnit - 7), "no access");
  Caught(copy(7, 8), "source pitch");
  Caught(copy(8, 7), "target pitch");
  Caught(copy(8, 2 * kGiB), "over the maximum");
}

TEST_F(StandInTest, CatchesBadMappings) {
  CUmemGenericAllocationHandle other = 0;
  Caught(cu.cuMemCreate(&other, kUnit / 2, &properties, 0), "granularity");
  Caught(cu.cuMemMap(base + 2 * kUnit + kPageBytes, kUnit, 0, handle, 0), "granularity");
  Caught(cu.cuMemMap(base, kUnit, 0, handle, 0), "already mapped");
  Caught(cu.cuMemMap(base + 3 * kUnit, kUnit, 0, handle, 0), "reservation");
  Caught(cu.cuMemSetAccess(base, 3 * kUnit, nullptr, 0), "whole mappings");
  Caught(cu.cuMemUnmap(base, kUnit / 2), "not the range");
  Caught(cu.cuMemAddressFree(base, kUnit), "not the range");
  Caught(cu.cuMemAddressFree(base, 3 * kUnit), "still mapped");
  Ok(cu.cuMemRelease(handle));
  Caught(cu.cuMemRelease(handle), "no such handle");
}

TEST_F(StandInTest, CatchesBadSharing) {
  constexpr auto kType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  int fd = -1;
  Caught(cu.cuMemExportToShareableHandle(&fd, handle, kType, 0), "not created for");
  properties.requestedHandleTypes = kType;
  Ok(cu.cuMemCreate(&handle, kUnit, &properties, 0));
  Ok(cu.cuMemExportToShareableHandle(&fd, handle, kType, 0));
  const Descriptor exported(fd);
  void* value = reinterpret_cast<void*>(static_cast<intptr_t>(fd));
  Caught(cu.cuMemImportFromShareableHandle(&handle, &fd, kType), "not the descriptor");
  Ok(cu.cuMemImportFromShareableHandle(&handle, value, kType));
  Caught(cu.cuMemExportToShareableHandle(&fd, handle, kType, 0), "not created for");
  Enter(1);
  Caught(cu.cuMemImportFromShareableHandle(&handle, value, kType), "another GPU");
}

TEST_F(StandInTest, CatchesBadPinning) {
  Caught(cu.cuMemHostRegister(host, 2 * kPageBytes, 0), "already registered");
  Caught(cu.cuMemHostRegister(host + kPageBytes + 1, 1, 0), "page-aligned");
  Caught(cu.cuMemHostRegister(reinterpret_cast<void*>(base), kPageBytes, 0), "not host memory");
  Caught(cu.cuMemHostUnregister(host + kPageBytes), "no registration");
  munmap(host, 2 * kPageBytes);
  Caught(cu.cuMemHostUnregister(host), "freed while registered");
  host = nullptr;
}

TEST_F(StandInTest, CatchesFreeingUnderPendingCopies) {
  Ok(cu.cuMemcpyHtoDAsync(base, host, 1, stream));
  Caught(cu.cuMemUnmap(base, kUnit), "pending");
  Caught(cu.cuMemHostUnregister(host), "pending");
  Caught(cu.cuStreamDestroy(stream), "pending");
  Caught(cu.cuEventSynchronize(event), "never recorded");
  Caught(cu.cuEventCreate(&event, CU_EVENT_INTERPROCESS), "lacks this flag");
  Ok(cu.cuStreamSynchronize(stream));
  Ok(cu.cuMemUnmap(base, kUnit));
  Ok(cu.cuMemHostUnregister(host));
  Ok(cu.cuStreamDestroy(stream));
  Caught(cu.cuStreamSynchronize(stream), "no such stream");
}

TEST_F(StandInTest, ReportsLeaks) {
  EXPECT_THAT(stand_in.Finish().problems,
              ElementsAre("leak: 1 context holds", "leak: 1 memory handles",
                          "leak: 1 address reservations", "leak: 2 mappings",
                          "leak: 1 host registrations", "leak: 1 streams", "leak: 1 events"));
  int count = 0;
  Caught(cu.cuDeviceGetCount(&count), "cuInit");
}

TEST(StandInCaptureTest, CatchesWaitsDuringAnotherThreadsCapture) {
  StandIn stand_in(StandIn::Variables{{"STAND_IN_CUDA_CAPTURING", "1"}});
  const CudaDriver& cu = *LoadCudaDriver().value();
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  WL_ASSERT_OK(WL_CUDA(cu, cuDevicePrimaryCtxRetain, &context, 0));
  WL_ASSERT_OK(WL_CUDA(cu, cuCtxPushCurrent, context));
  WL_ASSERT_OK(WL_CUDA(cu, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
  EXPECT_EQ(cu.cuStreamSynchronize(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  WL_ASSERT_OK(WL_CUDA(cu, cuThreadExchangeStreamCaptureMode, &mode));
  EXPECT_EQ(cu.cuStreamSynchronize(stream), CUDA_SUCCESS);
  EXPECT_EQ(cu.cuCtxSynchronize(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(cu.cuMemcpyDtoH(nullptr, 0, 0), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
}

std::vector<int> ThreeCalls(const char* fault) {
  const StandIn stand_in(StandIn::Variables{{"STAND_IN_CUDA_FAIL", fault}});
  const CudaDriver& cu = *LoadCudaDriver().value();
  CUuuid uuid{};
  return {cu.cuDeviceGetUuid(&uuid, 0), cu.cuDeviceGetUuid(&uuid, 0), cu.cuDeviceGetUuid(&uuid, 0)};
}

TEST(StandInFaultTest, FailsTheChosenCallWithTheChosenError) {
  EXPECT_THAT(ThreeCalls("cuDeviceGetUuid"), ElementsAre(999, 999, 999));
  EXPECT_THAT(ThreeCalls("cuDeviceGetUuid:2"), ElementsAre(0, 999, 0));
  EXPECT_THAT(ThreeCalls("cuDeviceGetUuid:3:2"), ElementsAre(0, 0, 2));
  EXPECT_THAT(ThreeCalls("cuDeviceGetUuid:0:801"), ElementsAre(801, 801, 801));
  EXPECT_THAT(ThreeCalls("cuDeviceGet"), ElementsAre(0, 0, 0));
}

}  // namespace
}  // namespace weightlift
