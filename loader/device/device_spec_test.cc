#include "loader/device/device_spec.h"

#include "base/testing.h"

namespace weightlift {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;
using Shares = std::vector<std::vector<int>>;

TEST(ParseDeviceSpecTest, ReadsEveryForm) {
  EXPECT_THAT(ParseDeviceSpec("cpu").value(), FieldsAre(DeviceKind::kCpu, 1, IsEmpty()));
  EXPECT_THAT(ParseDeviceSpec("4xcpu").value(), FieldsAre(DeviceKind::kCpu, 4, IsEmpty()));
  EXPECT_THAT(ParseDeviceSpec("cuda").value(), FieldsAre(DeviceKind::kCuda, 0, IsEmpty()));
  EXPECT_THAT(ParseDeviceSpec("8xcuda").value(), FieldsAre(DeviceKind::kCuda, 8, IsEmpty()));
  EXPECT_THAT(ParseDeviceSpec("cuda:2,0").value(),
              FieldsAre(DeviceKind::kCuda, 0, ElementsAre(2, 0)));
}

TEST(ParseDeviceSpecTest, RefusesAnythingElse) {
  for (const char* text : {"", "gpu", "xcpu", "0xcpu", "-1xcpu", "+2xcpu", "1025xcpu", "2xcuda:0",
                           "99999999999xcuda", "cuda:", "cuda:0,", "cuda:-1", "cuda: 1", "cpu:0"}) {
    EXPECT_THAT(ParseDeviceSpec(text), IsError(StatusCode::kInvalidArgument, text));
  }
  EXPECT_THAT(ParseDeviceSpec("cuda:1,1"), IsError(StatusCode::kInvalidArgument, "named twice"));
}

// Each letter is a GPU.
DeviceOffer Sees(std::string_view gpus, int count = 0) {
  DeviceOffer offer = {.count = count};
  for (const char gpu : gpus) {
    offer.devices.push_back({.kind = DeviceKind::kCuda, .uuid = std::string("GPU-") + gpu});
  }
  return offer;
}

TEST(DivideDevicesTest, HostMemoryIsNotDivided) {
  const DeviceOffer offer = {2, ListDevices({.count = 2}).value()};
  EXPECT_EQ(DivideDevices({offer, offer}).value(), (Shares{{0, 1}, {0, 1}}));
}

TEST(DivideDevicesTest, WorkersThatSeeTheSameGpusDivideThem) {
  // Two machines, with ranks dealt out in turn.
  EXPECT_EQ(DivideDevices({Sees("abcd"), Sees("wxyz"), Sees("abcd"), Sees("wxyz")}).value(),
            (Shares{{0, 1}, {0, 1}, {2, 3}, {2, 3}}));
}

TEST(DivideDevicesTest, WorkersKeepGpusThatOnlyTheySee) {
  EXPECT_EQ(DivideDevices({Sees("a"), Sees("b"), Sees("cd")}).value(), (Shares{{0}, {0}, {0, 1}}));
}

TEST(DivideDevicesTest, GoesByUuidNotByOrdinal) {
  EXPECT_EQ(DivideDevices({Sees("ab"), Sees("ba")}).value(), (Shares{{0}, {0}}));
}

TEST(DivideDevicesTest, CountsMayLeaveGpusUnused) {
  EXPECT_EQ(DivideDevices({Sees("abcde", 2), Sees("abcde", 2)}).value(), (Shares{{0, 1}, {2, 3}}));
  EXPECT_EQ(DivideDevices({Sees("abcd"), Sees("abcd", 1)}).value(), (Shares{{0, 1, 2}, {3}}));
}

TEST(DivideDevicesTest, RefusalsSayHowToLaunch) {
  const auto refused = [](const char* text) {
    return IsError(StatusCode::kFailedPrecondition, text);
  };
  EXPECT_THAT(DivideDevices({Sees("abc"), Sees("abc")}), refused("or pass --devices 1xcuda"));
  EXPECT_THAT(DivideDevices({Sees("a"), Sees("a")}),
              refused("workers 0, 1 share 1 GPU but need 2; start fewer workers"));
  EXPECT_THAT(DivideDevices({Sees("abcd", 4), Sees("abcd", 4)}), refused("--devices 2xcuda"));
  EXPECT_THAT(DivideDevices({Sees("ab", 8)}), refused("asks for 8 GPUs but sees 2"));
  EXPECT_THAT(DivideDevices({Sees("bc"), Sees("ab")}), refused("0 and 1 both see GPU-b"));
  EXPECT_THAT(DivideDevices({Sees("aa")}), refused("sees one GPU twice"));
  EXPECT_THAT(DivideDevices({Sees("a"), Sees("")}), refused("worker 1 has no device"));
}

}  // namespace
}  // namespace weightlift
