#include <string>

#include "absl/strings/str_replace.h"
#include "loader/cast/kernel.h"
#include "loader/device/stand_in/stand_in_fixture.h"

namespace weightlift {
namespace {

// The arguments widen two rows of two BF16, which are all poison.
class StandInKernelTest : public StandInTest {
 protected:
  void SetUp() override {
    StandInTest::SetUp();
    Ok(cu.cuModuleLoadData(&module, CastKernelPtx()));
    Ok(cu.cuModuleGetFunction(&function, module, kCastKernelName));
    args = {.from = base,
            .to = base + 16,
            .to_pitch = 16,
            .overflow = base + 64,
            .row_elements = 2,
            .rows = 2,
            .cast = {Float::kBF16, Float::kF32}};
  }

  CUresult Launch(unsigned blocks = 2, unsigned threads = 3) {
    void* parameter = &args;
    return cu.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, &parameter, nullptr);
  }

  CUresult LaunchWith(uint64_t CastKernelArgs::* field, uint64_t value) {
    std::swap(args.*field, value);
    const CUresult result = Launch();
    args.*field = value;
    return result;
  }

  CUmodule module = nullptr;
  CUfunction function = nullptr;
  CastKernelArgs args;
};

TEST_F(StandInKernelTest, RunsOnlyTheGridsThreadsAndOnlyOnceWaitedFor) {
  Ok(cu.cuMemsetD8Async(base, 7, 2, stream));
  Ok(Launch(1, 3));
  EXPECT_EQ(DeviceByte(0), kPoison);
  EXPECT_EQ(DeviceByte(16), kPoison);
  Ok(cu.cuStreamSynchronize(stream));
  EXPECT_EQ(DeviceByte(16), 0);
  EXPECT_EQ(DeviceByte(19), 7);
  EXPECT_EQ(DeviceByte(32), 0);
  EXPECT_EQ(DeviceByte(36), kPoison);
}

TEST_F(StandInKernelTest, CatchesBadLaunches) {
  Caught(Launch(0, 32), "empty or too large");
  Caught(Launch(1, 1025), "empty or too large");
  Caught(LaunchWith(&CastKernelArgs::from, base + 1), "misaligned");
  Caught(LaunchWith(&CastKernelArgs::to, base + 18), "misaligned");
  Caught(LaunchWith(&CastKernelArgs::to_pitch, 18), "misaligned");
  Caught(LaunchWith(&CastKernelArgs::to_pitch, 4), "rows overlap");
  Caught(LaunchWith(&CastKernelArgs::to, base + 4), "ranges overlap");
  Caught(LaunchWith(&CastKernelArgs::from, reinterpret_cast<uint64_t>(host)), "out of bounds");
  Caught(LaunchWith(&CastKernelArgs::to, base + kUnit - 20), "no access");
  Caught(LaunchWith(&CastKernelArgs::overflow, base + 2 * kUnit), "not mapped");
  Caught(cu.cuMemsetD8Async(base + kUnit - 1, 0, 2, stream), "no access");
}

TEST_F(StandInKernelTest, CatchesBadModules) {
  CUmodule other = nullptr;
  Caught(cu.cuModuleLoadData(&other, "text"), "not 64-bit PTX");
  Caught(cu.cuModuleGetFunction(&function, module, "Other"), "no such kernel");
  const std::string ptx = absl::StrReplaceAll(CastKernelPtx(), {{"_param_0[", "_param_0[1"}});
  Ok(cu.cuModuleLoadData(&other, ptx.c_str()));
  Caught(cu.cuModuleGetFunction(&function, other, kCastKernelName), "other parameters");
}

TEST_F(StandInKernelTest, CatchesAnotherContext) {
  Enter(1);
  Caught(Launch(), "the stream belongs to another context");
  Ok(cu.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  Caught(Launch(), "the module belongs to another context");
  Caught(cu.cuModuleUnload(module), "the module belongs to another context");
}

TEST_F(StandInKernelTest, CatchesFreeingUnderALaunchAndLaunchingAfterIt) {
  Ok(Launch());
  Caught(cu.cuModuleUnload(module), "pending");
  Caught(cu.cuMemUnmap(base, kUnit), "pending");
  Ok(cu.cuStreamSynchronize(stream));
  Ok(cu.cuModuleUnload(module));
  Caught(Launch(), "no such module");
}

TEST_F(StandInKernelTest, ReportsALeakedModule) {
  EXPECT_THAT(stand_in.Finish().problems, testing::Contains("leak: 1 modules"));
}

}  // namespace
}  // namespace weightlift
