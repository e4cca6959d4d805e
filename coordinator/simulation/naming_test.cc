// Which load may take a name, and which number it gets.
#include "coordinator/load/requests.h"
#include "coordinator/simulation/fixture.h"

namespace weightlift {
namespace {

class NamingTest : public ClusterFixture {
 protected:
  NamingTest() : ClusterFixture(/*workers=*/2, /*capacity=*/10 * kMiB) {}

  static v1::LoadRequest Defaulted(uint64_t mebibytes, const std::string& worker) {
    v1::LoadRequest request = ModelRequest("m", mebibytes, {worker});
    request.set_name_is_default(true);
    return request;
  }
  uint64_t VersionOf(const v1::LoadRequest& request) {
    const Ticket ticket = Submit(request);
    WL_EXPECT_OK(Finish(ticket));
    return View(ticket).version();
  }
  void Unload() {
    WL_ASSERT_OK(cluster_.coordinator().Unload("m", cluster_.now()));
    cluster_.Run(absl::Seconds(5));
  }
};

TEST(DefaultNames, GoWithThePathHoweverItIsSpelt) {
  const auto same = [](const char* wanted, const char* held) {
    internal::LoadRecord holder;
    holder.mutable_request()->mutable_spec()->set_checkpoint(held);
    v1::LoadRequest request;
    request.set_name_is_default(true);
    request.mutable_spec()->set_checkpoint(wanted);
    return CheckMayTakeName(request, "", holder).ok();
  };
  EXPECT_TRUE(same("/a/./final/", "/a//final"));
  EXPECT_TRUE(same("s3://a/final/", "s3://a/final"));
  EXPECT_TRUE(same("hf://org/m@1/unet", "hf://org/m/unet"));
  EXPECT_TRUE(same("hf://m@1/unet", "hf://m@2/unet"));
  EXPECT_FALSE(same("/a/final", "/b/final"));
  EXPECT_FALSE(same("/a/link/../final", "/a/final"));
  EXPECT_FALSE(same("s3://a/final", "gs://a/final"));
  EXPECT_FALSE(same("s3://a/m@1/final", "s3://a/m@2/final"));
  EXPECT_FALSE(same("hf://org/m", "hf://other/m"));
  EXPECT_FALSE(same("hf://m@1/a@1/unet", "hf://m@1/a@2/unet"));
}

TEST_F(NamingTest, ARestartedCoordinatorFindsTheNameTakenOnAnotherWorker) {
  WL_ASSERT_OK(Finish(Submit(Defaulted(2, "w0"))));
  RestartCoordinator();
  int withheld = 0;
  cluster_.on_command = [&](const ModelWorker& /*worker*/, const internal::Command& command) {
    return !command.has_describe() || ++withheld > 10;
  };
  EXPECT_THAT(Finish(Submit(Defaulted(4, "w1"))),
              IsError(absl::StatusCode::kAlreadyExists, "--name"));
  EXPECT_GT(withheld, 10);
  EXPECT_EQ(UsedMiB(0), 2U);
}

TEST_F(NamingTest, ADefaultNameEvictsNoModelThatWasAway) {
  WL_ASSERT_OK(Finish(Submit(Defaulted(2, "w0"))));
  cluster_.RestartCoordinator();
  cluster_.Connect(1);
  WL_ASSERT_OK(Finish(Submit(Defaulted(4, "w1"))));
  cluster_.Connect(0);
  cluster_.Run(absl::Seconds(20));
  EXPECT_EQ(UsedMiB(0), 2U);
  EXPECT_EQ(UsedMiB(1), 4U);
}

TEST_F(NamingTest, NumbersGoOnWhereNoVersionIsLeft) {
  EXPECT_EQ(VersionOf(ModelRequest("m", 2, {"w0"})), 1U);
  Unload();
  RestartCoordinator();
  EXPECT_EQ(VersionOf(ModelRequest("m", 2, {"w1"})), 2U);
  cluster_.RestartWorker(0);
  cluster_.RestartWorker(1);
  RestartCoordinator();
  EXPECT_EQ(VersionOf(ModelRequest("m", 2, {"w0"})), 3U);
}

TEST_F(NamingTest, NumbersOutlastTheLoadsThatAreRemembered) {
  if (kSanitized) GTEST_SKIP() << "too slow without the optimiser";
  EXPECT_EQ(VersionOf(ModelRequest("m", 2, {"w0"})), 1U);
  Unload();
  for (int i = 0; i < 70; ++i) WL_ASSERT_OK(Finish(Submit(ModelRequest("other", 2, {"w1"}))));
  ASSERT_TRUE(cluster_.coordinator().registry().Named("m").empty());
  EXPECT_EQ(VersionOf(ModelRequest("m", 2, {"w1"})), 2U);
}

}  // namespace
}  // namespace weightlift
