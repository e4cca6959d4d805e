// The CUDA back end under conditions that only the stand-in driver can arrange.
#include <algorithm>
#include <cstring>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "loader/device/cuda_device.h"
#include "loader/device/cuda_driver.h"
#include "loader/device/device_spec.h"
#include "loader/device/host_memory.h"
#include "loader/device/stand_in/testing.h"

namespace weightlift {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Variables = StandIn::Variables;

constexpr uint64_t kBuffer = 2 * kMiB;

absl::StatusOr<std::unique_ptr<Device>> OpenGpu() {
  WL_ASSIGN_OR_RETURN(const auto infos, ListDevices({.kind = DeviceKind::kCuda, .ordinals = {1}}));
  return OpenDevice(infos[0]);
}

absl::StatusOr<std::unique_ptr<Region>> Share(Device& device, Region& region,
                                              Access access = Access::kRead) {
  WL_ASSIGN_OR_RETURN(std::vector<SharedBuffer> shared, region.Export(access));
  std::vector<uint64_t> sizes(shared.size());
  std::ranges::transform(shared, sizes.begin(), &SharedBuffer::bytes);
  auto next = shared.begin();
  return device.Import(sizes, access, [&] { return std::move(next++->fd); });
}

// Uses every driver function but those of CurrentCudaDevice, and leaves a cast and a copy
// pending. DATA_LOSS if wrong bytes arrive.
absl::Status SmallLoad(Fallbacks& fallbacks) {
  WL_ASSIGN_OR_RETURN(const auto device, OpenGpu());
  WL_RETURN_IF_ERROR(device->Pools().status());
  WL_ASSIGN_OR_RETURN(const auto region,
                      device->Allocate(std::vector(3, kBuffer), Sharing::kShareable, fallbacks));
  Fallbacks of_the_host;
  WL_ASSIGN_OR_RETURN(const HostMemory staging, HostMemory::Allocate(kPageBytes, of_the_host));
  std::byte* source = staging.span().data();
  std::memcpy(source, "abcd..efgh..ij", 14);
  const auto pin = device->PinSource(staging.span(), fallbacks);
  WL_ASSIGN_OR_RETURN(const auto queue, device->NewQueue());

  const Address to = region->address() + 2 * kBuffer - 6;
  WL_RETURN_IF_ERROR(queue->Put({source, 6, to, 4, 4, 2}));
  WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket first, queue->Mark());
  WL_RETURN_IF_ERROR(queue->Put({.from = source + 12, .to = to + 8, .row_bytes = 2}));
  WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket second, queue->Mark());
  WL_RETURN_IF_ERROR(queue->IsDone(first).status());
  WL_RETURN_IF_ERROR(queue->Wait(second));

  std::string arrived(10, ' ');
  WL_ASSIGN_OR_RETURN(auto imported, Share(*device, *region));
  const Address from = imported->address() + (to - region->address());
  WL_RETURN_IF_ERROR(device->Read(from, std::as_writable_bytes(std::span(arrived))));
  if (arrived != "abcdefghij") return absl::DataLossError(arrived);
  imported.reset();

  constexpr Cast kWiden = {Float::kBF16, Float::kF32};
  WL_RETURN_IF_ERROR(queue->Put({.from = source, .to = to + 2, .row_bytes = 2, .cast = kWiden}));
  WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket third, queue->Mark());
  WL_RETURN_IF_ERROR(queue->Wait(third));
  WL_ASSIGN_OR_RETURN(const std::optional<uint32_t> overflowed, queue->Overflowed());
  if (overflowed) return absl::DataLossError("an overflow");
  WL_RETURN_IF_ERROR(queue->Put({.from = source, .to = to + 2, .row_bytes = 2, .cast = kWiden}));
  WL_RETURN_IF_ERROR(queue->Put({.from = source, .to = to, .row_bytes = 1}));
  return queue->Mark().status();
}

struct Outcome {
  absl::Status status;
  std::vector<std::string> fallbacks;
  std::string warnings;
  StandInLog log;
};

Outcome LoadWith(Variables variables) {
  StandIn stand_in(std::move(variables));
  Fallbacks fallbacks;
  testing::internal::CaptureStderr();
  const absl::Status status = SmallLoad(fallbacks);
  return {status, fallbacks.notes(), testing::internal::GetCapturedStderr(), stand_in.Finish()};
}

TEST(CudaDeviceTest, EveryFailingCallIsReportedAndLeaksNothing) {
  const Outcome clean = LoadWith({});
  WL_ASSERT_OK(clean.status);
  ASSERT_THAT(clean.log.problems, IsEmpty());
#define WL_NAME(function) #function,
  std::set<std::string> functions = {WL_CUDA_FUNCTIONS(WL_NAME)};
#undef WL_NAME
  for (const char* other :
       {"cuCtxGetCurrent", "cuCtxGetDevice", "cuGetErrorName", "cuGetErrorString"}) {
    functions.erase(other);
  }
  ASSERT_EQ(clean.log.calls.size(), functions.size()) << "the load misses a function";

  // What these fail to free stays, whatever the caller does. So does all that needed the context.
  const std::set<std::string> frees = {"cuDevicePrimaryCtxRelease",
                                       "cuEventDestroy",
                                       "cuMemAddressFree",
                                       "cuMemHostUnregister",
                                       "cuMemRelease",
                                       "cuMemUnmap",
                                       "cuModuleUnload",
                                       "cuStreamDestroy"};
  for (const auto& [function, count] : clean.log.calls) {
    for (int call = 1; call <= count; ++call) {
      const std::string fault = absl::StrCat(function, ":", call);
      SCOPED_TRACE(fault);
      const Outcome outcome = LoadWith({{"STAND_IN_CUDA_FAIL", fault}});
      ASSERT_EQ(outcome.log.injected, 1);
      const std::string cause = function + " failed with CUDA_ERROR_UNKNOWN";
      const bool in_clean_up = outcome.status.ok() && outcome.fallbacks.empty();
      if (in_clean_up && function == "cuMemSetAccess") {
        // It was the call for all peers, which were then asked for one by one.
        EXPECT_EQ(outcome.log.calls.at(function), count + 3);
      } else if (in_clean_up) {
        EXPECT_THAT(outcome.warnings, HasSubstr("cuda:1: while cleaning up, " + cause));
        EXPECT_TRUE(frees.contains(function) || function.starts_with("cuCtx") ||
                    function == "cuStreamSynchronize" || function.starts_with("cuThread"));
      } else if (outcome.status.ok()) {
        EXPECT_THAT(outcome.fallbacks, ElementsAre(HasSubstr("pinning refused (cuda:1: " + cause)));
      } else {
        EXPECT_THAT(outcome.status, IsError(StatusCode::kInternal, cause));
        const bool names_no_device = function == "cuInit" || function == "cuDeviceGetCount";
        EXPECT_TRUE(names_no_device || outcome.status.message().find("cuda:") != std::string::npos);
      }
      if (!in_clean_up || (!frees.contains(function) && function != "cuCtxPushCurrent")) {
        EXPECT_THAT(outcome.log.problems, IsEmpty());
      }
    }
  }
}

TEST(CudaDeviceTest, NamesAnErrorThatTheDriverCannot) {
  EXPECT_THAT(LoadWith({{"STAND_IN_CUDA_FAIL", "cuMemMap:2:998"}}).status,
              IsError(StatusCode::kInternal,
                      "cuda:1: allocating 6.00 MiB: cuMemMap failed with CUDA error 998"));
}

TEST(CudaDeviceTest, CopiesFromPinnedMemoryAndReusesEvents) {
  Outcome outcome = LoadWith({});
  EXPECT_THAT(outcome.fallbacks, IsEmpty());
  EXPECT_EQ(outcome.log.pageable_copies, 0);
  EXPECT_EQ(outcome.log.calls["cuMemcpy2DAsync"], 1);
  EXPECT_EQ(outcome.log.calls["cuMemCreate"], 3 + 1);
  EXPECT_EQ(outcome.log.calls["cuEventRecord"], 4);
  EXPECT_EQ(outcome.log.calls["cuEventCreate"], 2);
}

TEST(CudaDeviceTest, CopiesRowByRowPastTheMaximumPitch) {
  for (const int max_pitch : {5, 6}) {
    Outcome outcome = LoadWith({{"STAND_IN_CUDA_MAX_PITCH", absl::StrCat(max_pitch)}});
    WL_EXPECT_OK(outcome.status);
    EXPECT_EQ(outcome.log.calls["cuMemcpy2DAsync"], max_pitch == 6 ? 1 : 0);
  }
}

TEST(CudaDeviceTest, CopesWithOtherGranularities) {
  Outcome fine = LoadWith({{"STAND_IN_CUDA_GRANULARITY", "65536"}});
  WL_EXPECT_OK(fine.status);
  EXPECT_THAT(fine.fallbacks, IsEmpty());

  Outcome coarse = LoadWith({{"STAND_IN_CUDA_GRANULARITY", absl::StrCat(4 * kMiB)}});
  WL_EXPECT_OK(coarse.status);
  EXPECT_THAT(coarse.log.problems, IsEmpty());
  EXPECT_THAT(coarse.fallbacks, ElementsAre(HasSubstr("units of 4.00 MiB")));
  EXPECT_EQ(coarse.log.calls["cuMemCreate"], 2 + 1);
}

TEST(CudaDeviceTest, FreeMemoryFollowsRegions) {
  const StandIn stand_in(Variables{{"STAND_IN_CUDA_MEMORY", absl::StrCat(3 * kBuffer)}});
  WL_ASSERT_OK_AND_ASSIGN(const auto device, OpenGpu());
  const auto free_bytes = [&] { return device->Pools().value().at(0).free_bytes; };
  Fallbacks fallbacks;
  WL_ASSERT_OK_AND_ASSIGN(auto region,
                          device->Allocate(std::vector(2, kBuffer), Sharing::kPrivate, fallbacks));
  EXPECT_THAT(device->Allocate(std::vector(2, kBuffer), Sharing::kPrivate, fallbacks),
              IsError(StatusCode::kResourceExhausted, "CUDA_ERROR_OUT_OF_MEMORY"));
  EXPECT_EQ(free_bytes(), kBuffer);
  region.reset();
  EXPECT_EQ(free_bytes(), 3 * kBuffer);
}

TEST(CudaDeviceTest, RefusesToShareOnAGpuThatCannot) {
  const Outcome outcome = LoadWith({{"STAND_IN_CUDA_CAN_SHARE", "0"}});
  EXPECT_THAT(outcome.status, IsError(StatusCode::kFailedPrecondition, "cannot share memory"));
  EXPECT_THAT(outcome.log.problems, IsEmpty());
}

TEST(CudaDeviceTest, AReaderHasNoWriteAccess) {
  StandIn stand_in;
  {
    WL_ASSERT_OK_AND_ASSIGN(const auto device, OpenGpu());
    Fallbacks fallbacks;
    const auto region = device->Allocate({&kBuffer, 1}, Sharing::kShareable, fallbacks).value();
    WL_ASSERT_OK_AND_ASSIGN(const auto reader, Share(*device, *region));
    const std::byte byte{};
    EXPECT_FALSE(device->NewQueue()
                     .value()
                     ->Put({.from = &byte, .to = reader->address(), .row_bytes = 1})
                     .ok());
  }
  EXPECT_THAT(stand_in.Finish().problems, ElementsAre(HasSubstr("no access")));
}

TEST(CudaDeviceTest, OpensItsMemoryToTheGpusThatCanReachIt) {
  StandIn stand_in(Variables{{"STAND_IN_CUDA_GROUP_SIZE", "2"}});
  {
    WL_ASSERT_OK_AND_ASSIGN(const auto infos, ListDevices({.kind = DeviceKind::kCuda}));
    EXPECT_EQ(infos[1].numa_node, 0);
    EXPECT_EQ(infos[2].numa_node, 1);
    const auto peer = OpenDevice(infos[0]).value();
    const auto device = OpenDevice(infos[1]).value();
    Fallbacks fallbacks;
    const auto own = device->Allocate({&kBuffer, 1}, Sharing::kPrivate, fallbacks).value();
    const auto shared = device->Allocate({&kBuffer, 1}, Sharing::kShareable, fallbacks).value();
    const auto attached = Share(*device, *shared, Access::kWrite).value();
    const auto read_only = Share(*device, *shared).value();
    EXPECT_THAT(fallbacks.notes(), IsEmpty());

    // A cast is a kernel of the queue's GPU.
    const auto widened = [&](const Region& into, const Region& from) {
      constexpr uint16_t kTwo = 0x4000;
      CHECK_OK(peer->NewQueue().value()->Put({.from = reinterpret_cast<const std::byte*>(&kTwo),
                                              .to = into.address(),
                                              .row_bytes = sizeof(kTwo),
                                              .cast = {Float::kBF16, Float::kF32}}));
      float value = 0;
      CHECK_OK(peer->Read(from.address(), std::as_writable_bytes(std::span(&value, 1))));
      return value;
    };
    EXPECT_EQ(widened(*own, *own), 2);
    EXPECT_EQ(widened(*attached, *read_only), 2);
    const std::byte byte{};
    EXPECT_FALSE(peer->NewQueue()
                     .value()
                     ->Put({.from = &byte, .to = read_only->address(), .row_bytes = 1})
                     .ok());
  }
  EXPECT_THAT(stand_in.Finish().problems, ElementsAre(HasSubstr("no access")));
}

TEST(CudaDeviceTest, DoesWithoutTheNumaNodeOnAnOlderDriver) {
  const StandIn stand_in(Variables{{"STAND_IN_CUDA_GROUP_SIZE", "2"},
                                   {"STAND_IN_CUDA_FAIL", "cuDeviceGetAttribute:0:1"}});
  EXPECT_EQ(ListCudaDevices().value().at(0).numa_node, std::nullopt);
}

TEST(CudaDeviceTest, TellsTheCurrentDeviceOrWhyItCannot) {
  for (const std::string fault : {"", "cuCtxGetCurrent", "cuCtxGetDevice"}) {
    const StandIn stand_in(Variables{{"STAND_IN_CUDA_FAIL", fault}});
    WL_ASSERT_OK_AND_ASSIGN(const CudaDriver* driver, LoadCudaDriver());
    CUcontext own = nullptr;
    WL_ASSERT_OK(WL_CUDA(*driver, cuDevicePrimaryCtxRetain, &own, 3));
    WL_ASSERT_OK(WL_CUDA(*driver, cuCtxPushCurrent, own));
    if (fault.empty()) {
      EXPECT_EQ(CurrentCudaDevice().value()->name, "cuda:3");
    } else {
      EXPECT_THAT(CurrentCudaDevice(), IsError(StatusCode::kInternal, fault));
    }
  }
}

TEST(CudaDeviceTest, LeavesTheCallersContextAndCaptureMode) {
  const StandIn stand_in;
  WL_ASSERT_OK_AND_ASSIGN(const CudaDriver* driver, LoadCudaDriver());
  CUcontext own = nullptr;
  WL_ASSERT_OK(WL_CUDA(*driver, cuDevicePrimaryCtxRetain, &own, 3));
  WL_ASSERT_OK(WL_CUDA(*driver, cuCtxPushCurrent, own));
  Fallbacks fallbacks;
  WL_ASSERT_OK(SmallLoad(fallbacks));
  CUcontext current = nullptr;
  WL_ASSERT_OK(WL_CUDA(*driver, cuCtxPopCurrent, &current));
  EXPECT_EQ(current, own);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  WL_ASSERT_OK(WL_CUDA(*driver, cuThreadExchangeStreamCaptureMode, &mode));
  EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

TEST(CudaDeviceTest, ListsVisibleGpusWithoutAContext) {
  StandIn stand_in(Variables{{"CUDA_VISIBLE_DEVICES", "2,GPU-005a,9,1"}});
  WL_ASSERT_OK_AND_ASSIGN(const auto infos, ListDevices({.kind = DeviceKind::kCuda}));
  ASSERT_EQ(infos.size(), 2U);
  EXPECT_EQ(infos[0].name, "cuda:0");
  EXPECT_EQ(infos[0].uuid, "GPU-025a5a5a-5a5a-5a5a-5a5a-5a5a5a5a5a5a");
  EXPECT_EQ(infos[1].uuid, "GPU-005a5a5a-5a5a-5a5a-5a5a-5a5a5a5a5a5a");
  EXPECT_EQ(infos[1].model, "Stand-in GPU");
  EXPECT_THAT(ListDevices({.kind = DeviceKind::kCuda, .ordinals = {0, 2}}),
              IsError(StatusCode::kNotFound, "there is no cuda:2: this process sees 2 GPUs"));
  EXPECT_FALSE(stand_in.Finish().calls.contains("cuDevicePrimaryCtxRetain"));
}

TEST(CudaDeviceTest, DefaultIsHostMemoryOnlyWhereThereIsNoGpu) {
  const auto default_with = [](Variables variables) {
    const StandIn stand_in(std::move(variables));
    return DefaultDeviceSpec();
  };
  EXPECT_EQ(default_with({}).value().kind, DeviceKind::kCuda);
  EXPECT_EQ(default_with({{"CUDA_VISIBLE_DEVICES", ""}}).value().kind, DeviceKind::kCpu);
  EXPECT_EQ(default_with({{"STAND_IN_CUDA_DEVICES", "0"}}).value().count, 1);
  EXPECT_EQ(default_with({{"STAND_IN_CUDA_FAIL", "cuInit:0:34"}}).value().kind, DeviceKind::kCpu);
  EXPECT_THAT(default_with({{"STAND_IN_CUDA_FAIL", "cuInit:0:803"}}),
              IsError(StatusCode::kInternal, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"));
}

}  // namespace
}  // namespace weightlift
