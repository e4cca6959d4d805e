#include "loader/pipeline/weights.h"

#include <sys/stat.h>

#include "base/testing.h"
#include "loader/device/device_spec.h"
#include "loader/layout/apply.h"
#include "loader/layout/rules.h"
#include "loader/layout/testing.h"

namespace weightlift {
namespace {

// Two shareable devices, each with half of the columns, in buffers far smaller than a block.
class WeightsTest : public testing::Test {
 protected:
  static constexpr uint64_t kBufferBytes = 128 * kKiB;
  static constexpr uint64_t kShardBytes = 16 * kMiB;

  static Plan PlanOfColumns() {
    auto manifest = std::make_shared<const Manifest>(ManifestOf({{"w", {4096, 2048}}}, kPageBytes));
    const auto layout =
        ParseLayout(R"({"rules": [{"match": "w", "split": [{"dim": 1, "axes": ["a"]}]}]})");
    return Plan::Create(manifest, ApplyLayout(*manifest, layout.value(), "a=2", 2).value(),
                        {{.devices = 2}}, {.max_buffer_bytes = kBufferBytes})
        .value();
  }

  absl::StatusOr<Weights> Allocate(Weights::Pages pages) {
    return Weights::Allocate(host, std::array{first.get(), second.get()}, Sharing::kShareable,
                             fallbacks, progress, stop.get_token(), pages);
  }

  static uint64_t TakenBytes(Weights& weights, uint32_t device) {
    const std::vector<SharedBuffer> buffers =
        weights.TakeRegion(device)->Export(Access::kWrite).value();
    uint64_t bytes = 0;
    for (const SharedBuffer& buffer : buffers) {
      struct stat status{};
      EXPECT_EQ(fstat(buffer.fd.get(), &status), 0);
      bytes += status.st_blocks * 512;
    }
    return bytes;
  }

  const Plan plan = PlanOfColumns();
  const HostPlan host = HostPlan::Create(plan, 0).value();
  const std::unique_ptr<Device> first = OpenDevice({.name = "cpu:0"}).value();
  const std::unique_ptr<Device> second = OpenDevice({.name = "cpu:1"}).value();
  Fallbacks fallbacks;
  Progress progress;
  std::stop_source stop;
};

TEST_F(WeightsTest, ABlockTakesThePagesThatItWritesUnlessItIsStopped) {
  WL_ASSERT_OK_AND_ASSIGN(Weights weights, Allocate(Weights::Pages::kByBlock));
  BlockStream blocks(host, weights.placement());
  const Block block = blocks.Next().value_or(Block{});
  ASSERT_GT(block.range.size(), 3 * kBufferBytes);
  WL_ASSERT_OK(weights.MakeResident(block, fallbacks, progress, stop.get_token()));
  EXPECT_GT(progress.steps, 0U);
  stop.request_stop();
  EXPECT_THAT(
      weights.MakeResident(blocks.Next().value_or(Block{}), fallbacks, progress, stop.get_token()),
      IsError(absl::StatusCode::kCancelled, ""));
  for (const uint32_t device : {0, 1}) {
    const uint64_t half = block.range.size() / 2;
    EXPECT_THAT(TakenBytes(weights, device),
                testing::AllOf(testing::Ge(half), testing::Le(half + kBufferBytes)));
  }
}

TEST_F(WeightsTest, AllPagesAreTakenAtOnceUnlessThatIsStopped) {
  WL_ASSERT_OK_AND_ASSIGN(Weights weights, Allocate(Weights::Pages::kAtOnce));
  EXPECT_FALSE(weights.lacks_pages());
  for (const uint32_t device : {0, 1}) EXPECT_GE(TakenBytes(weights, device), kShardBytes);
  stop.request_stop();
  EXPECT_THAT(Allocate(Weights::Pages::kAtOnce), IsError(absl::StatusCode::kCancelled, ""));
}

}  // namespace
}  // namespace weightlift
