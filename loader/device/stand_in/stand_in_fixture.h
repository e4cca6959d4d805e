#pragma once

#include <sys/mman.h>

#include <string>
#include <vector>

#include "base/units.h"
#include "loader/device/cuda_driver.h"
#include "loader/device/stand_in/testing.h"

namespace weightlift {

// A fixture that calls the stand-in driver directly. Device 0 is current. Of three reserved units
// the first is writable and the second only mapped. Of two host pages the first is pinned.
class StandInTest : public testing::Test {
 protected:
  static constexpr uint64_t kUnit = 2 * kMiB;
  static constexpr int kPoison = 0xA5;

  void SetUp() override {
    WL_ASSERT_OK_AND_ASSIGN(const CudaDriver* driver, LoadCudaDriver());
    cu = *driver;
    host = static_cast<uint8_t*>(
        mmap(nullptr, 2 * kPageBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    Enter(0);
    Ok(cu.cuMemAddressReserve(&base, 3 * kUnit, 0, 0, 0));
    Ok(cu.cuMemCreate(&handle, kUnit, &properties, 0));
    Ok(cu.cuMemMap(base, kUnit, 0, handle, 0));
    Ok(cu.cuMemMap(base + kUnit, kUnit, 0, handle, 0));
    Allow(0, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    Ok(cu.cuMemHostRegister(host, kPageBytes, 0));
    Ok(cu.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    Ok(cu.cuEventCreate(&event, 0));
  }

  void TearDown() override {
    munmap(host, 2 * kPageBytes);
    std::vector<std::string> violations = stand_in.Finish().problems;
    std::erase_if(violations, [](const std::string& line) { return line.starts_with("leak"); });
    ASSERT_EQ(violations.size(), expected.size()) << testing::PrintToString(violations);
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_THAT(violations[i], testing::HasSubstr(expected[i]));
  }

  static void Ok(CUresult result) { EXPECT_EQ(result, CUDA_SUCCESS); }

  void Caught(CUresult result, const char* violation) {
    EXPECT_NE(result, CUDA_SUCCESS) << violation;
    expected.emplace_back(violation);
  }

  void Enter(CUdevice device) const {
    CUcontext context = nullptr;
    Ok(cu.cuDevicePrimaryCtxRetain(&context, device));
    Ok(cu.cuCtxPushCurrent(context));
  }

  void Allow(CUdevice device, CUmemAccess_flags flags) const {
    const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device}, flags};
    Ok(cu.cuMemSetAccess(base, kUnit, &access, 1));
  }

  int DeviceByte(uint64_t offset) const {
    uint8_t byte = 0;
    Ok(cu.cuMemcpyDtoH(&byte, base + offset, 1));
    return byte;
  }

  StandIn stand_in;
  CudaDriver cu;
  CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                    .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUdeviceptr base = 0;
  CUmemGenericAllocationHandle handle = 0;
  CUstream stream = nullptr;
  CUevent event = nullptr;
  uint8_t* host = nullptr;
  std::vector<std::string> expected;
};

}  // namespace weightlift
