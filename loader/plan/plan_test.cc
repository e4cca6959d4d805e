#include <map>
#include <random>

#include "absl/strings/str_cat.h"
#include "base/testing.h"
#include "loader/layout/apply.h"
#include "loader/layout/rules.h"
#include "loader/layout/testing.h"
#include "loader/plan/block_stream.h"

namespace weightlift {
namespace {

using ::testing::ElementsAre;

// Destination byte to source byte.
using ByteMap = std::map<uint64_t, uint64_t>;

void AddBytes(StridedCopy copy, ByteMap& bytes) {
  if (copy.contiguous()) {
    for (uint64_t i = 0; i < copy.run_bytes; ++i) {
      ASSERT_TRUE(bytes.emplace(copy.to + i, copy.from + i).second) << "a byte is written twice";
    }
    return;
  }
  const Stride outer = copy.strides.front();
  copy.strides.erase(copy.strides.begin());
  for (uint64_t i = 0; i < outer.count; ++i, copy.from += outer.from, copy.to += outer.to) {
    AddBytes(copy, bytes);
  }
}

// A box in two arrays, and its bytes worked out one by one.
struct RandomBox {
  explicit RandomBox(std::mt19937& random) {
    for (uint64_t rank = random() % 5; rank > 0; --rank) {
      extent.push_back(1 + random() % 4);
      for (int side = 0; side < 2; ++side) {
        origin[side].push_back(random() % 3 / 2);
        shape[side].push_back(origin[side].back() + extent.back() + random() % 3 / 2);
      }
    }
    for (uint64_t element = 0; element < ElementCount(extent); ++element) {
      std::array<uint64_t, 2> at{};
      uint64_t inner = ElementCount(extent);
      for (size_t dim = 0; dim < extent.size(); ++dim) {
        inner /= extent[dim];
        for (int side = 0; side < 2; ++side) {
          at[side] =
              at[side] * shape[side][dim] + origin[side][dim] + element / inner % extent[dim];
        }
      }
      for (int byte = 0; byte < 2; ++byte) bytes[2 * at[1] + byte] = 2 * at[0] + byte;
    }
    copy =
        CopyOfBox(extent, 16, {shape[0], origin[0]}, {shape[1], origin[1]}).value_or(StridedCopy());
  }

  Dims extent;
  std::array<Dims, 2> shape, origin;
  ByteMap bytes;
  StridedCopy copy;
};

TEST(StridedCopy, ClipsToExactlyTheWindow) {
  std::mt19937 random(1);
  for (int round = 0; round < Rounds(2000); ++round) {
    const RandomBox box(random);
    const uint64_t reach = box.copy.SourceHull().end + 2;
    const uint64_t begin = round % 4 == 0 ? 0 : random() % reach;
    const Range window{.begin = begin, .end = round % 3 == 0 ? reach : begin + random() % reach};
    ByteMap got;
    size_t parts = 0;
    Clip(box.copy, window, [&](const StridedCopy& part) {
      AddBytes(part, got);
      ++parts;
    });
    ByteMap wanted = box.bytes;
    std::erase_if(wanted,
                  [&](auto b) { return b.second < window.begin || b.second >= window.end; });
    ASSERT_EQ(got, wanted) << "round " << round;
    ASSERT_LE(parts, 2 * box.copy.strides.size() + 1);
  }
}

TEST(StridedCopy, RunsCoverExactlyTheSource) {
  std::mt19937 random(2);
  for (int round = 0; round < Rounds(1000); ++round) {
    const RandomBox box(random);
    std::vector<uint64_t> wanted;
    for (const auto [to, from] : box.bytes) wanted.push_back(from);
    std::vector<uint64_t> got;
    for (Range run = NextRun(box.copy, 0); !run.empty(); run = NextRun(box.copy, run.begin + 1)) {
      got.push_back(run.begin);
    }
    ASSERT_EQ(got, wanted) << "round " << round;
  }
}

Plan PlanOf(const std::vector<TensorSpec>& tensors, std::string_view splits, uint32_t hosts,
            HostShape shape, PlanOptions options = {}) {
  auto manifest = std::make_shared<const Manifest>(ManifestOf(tensors, /*header_bytes=*/1000));
  const v1::Layout layout =
      ParseLayout(absl::StrCat(R"({"rules": [{"match": ".*", "split": [)", splits, "]}]}")).value();
  Sharding sharding = ApplyLayout(*manifest, layout, "", hosts * shape.devices).value();
  return Plan::Create(manifest, std::move(sharding), std::vector(hosts, shape), std::move(options))
      .value();
}

constexpr std::string_view kRows = R"({"dim": 0, "axes": ["x"]})";
constexpr std::string_view kColumns = R"({"dim": -1, "axes": ["x"]})";

std::vector<Block> BlocksOf(const HostPlan& host) {
  const Placement placement(host);
  BlockStream stream(host, placement);
  std::vector<Block> blocks;
  while (std::optional<Block> block = stream.Next()) blocks.push_back(*std::move(block));
  return blocks;
}

TEST(HostPlan, ReadsAcrossSmallGapsOnly) {
  const Plan narrow = PlanOf({{"w", {100, 1024}}}, kColumns, 2, {});
  EXPECT_EQ(HostPlan::Create(narrow, 0)->storage_bytes(), 100U * 4096 - 2048);
  const Plan wide = PlanOf({{"w", {100, kMiB}}}, kColumns, 2, {});
  EXPECT_EQ(HostPlan::Create(wide, 1)->storage_bytes(), 200 * kMiB);
}

TEST(HostPlan, ReadsOnceForAllLocalDevices) {
  const Plan plan = PlanOf({{"w", {kMiB}}}, "", 1, {.devices = 8});
  WL_ASSERT_OK_AND_ASSIGN(const HostPlan host, HostPlan::Create(plan, 0));
  EXPECT_EQ(host.storage_bytes(), 4 * kMiB);
  EXPECT_EQ(host.devices()[7].weight_bytes, 4 * kMiB);
}

TEST(HostPlan, KeepsBuffersUnderTheMaximum) {
  const Plan plan = PlanOf({{"w", {5 * kGiB + 1}, DType::kU8}}, "", 1, {.kind = DeviceKind::kCuda},
                           {.max_buffer_bytes = 2 * kGiB + 5});
  EXPECT_THAT(HostPlan::Create(plan, 0)->devices()[0].buffers,
              ElementsAre(2 * kGiB, 2 * kGiB, kGiB + 2 * kMiB));
}

TEST(HostPlan, RefusesACutInsideAByte) {
  const auto host_of = [](DType dtype, const Dims& shape, std::string_view splits) {
    return HostPlan::Create(PlanOf({{"packed", shape, dtype}}, splits, 2, {}), 0).status();
  };
  const auto refused = IsError(absl::StatusCode::kInvalidArgument, "'packed'");
  EXPECT_THAT(host_of(DType::kF4, {2, 6}, kColumns), refused);
  EXPECT_THAT(host_of(DType::kF4, {2, 3}, kRows), refused);
  EXPECT_THAT(host_of(DType::kF6E2M3, {2, 4}, kColumns), refused);
  WL_EXPECT_OK(host_of(DType::kF4, {4, 3}, kRows));
  WL_EXPECT_OK(host_of(DType::kF6E2M3, {2, 8}, kColumns));
}

TEST(Placement, LargeRunsKeepTheirOffsetInThePage) {
  const Plan plan = PlanOf({{"a", {2, kMiB + 6}}, {"b", {2, kMiB + 10}}}, kRows, 1, {.devices = 2});
  WL_ASSERT_OK_AND_ASSIGN(const HostPlan host, HostPlan::Create(plan, 0));
  for (const Block& block : BlocksOf(host)) {
    for (const Put& put : block.puts) {
      EXPECT_EQ(put.copy.from % kPageBytes, put.copy.to % kPageBytes);
    }
  }
}

TEST(BlockStream, JoinsManySmallTensorsIntoOneCopy) {
  std::vector<TensorSpec> tensors;
  tensors.reserve(5000);
  for (int i = 0; i < 5000; ++i) tensors.push_back({absl::StrCat("t", i), {64}});
  const Plan plan = PlanOf(tensors, "", 1, {.kind = DeviceKind::kCuda});
  WL_ASSERT_OK_AND_ASSIGN(const HostPlan host, HostPlan::Create(plan, 0));
  const std::vector<Block> blocks = BlocksOf(host);
  EXPECT_EQ(blocks.size(), 5U);
  for (const Block& block : blocks) EXPECT_EQ(block.puts.size(), 1U);
}

TEST(BlockStream, IsOneForwardPassThatAgreesWithTheMeasure) {
  std::mt19937 random(3);
  constexpr std::array kTypes = {DType::kU8, DType::kBF16, DType::kF32, DType::kI64};
  for (int round = 0; round < Rounds(200); ++round) {
    SCOPED_TRACE(round);
    std::vector<TensorSpec> tensors(1 + random() % 8);
    for (size_t i = 0; i < tensors.size(); ++i) {
      const uint64_t columns = random() % (random() % 2 == 0 ? 50 : 90000);
      tensors[i] = {absl::StrCat(i), {random() % 9, columns}, kTypes[random() % 4]};
    }
    const HostShape shape{.kind = random() % 2 == 0 ? DeviceKind::kCpu : DeviceKind::kCuda,
                          .devices = static_cast<uint32_t>(1 + random() % 3)};
    const uint64_t budget = kPageBytes << (random() % 14);
    const Plan plan = PlanOf(tensors, std::array{kRows, kColumns, std::string_view()}[random() % 3],
                             3, shape, {.staging_bytes = budget});
    WL_ASSERT_OK_AND_ASSIGN(const HostPlan host, HostPlan::Create(plan, random() % 3));
    ASSERT_LE(host.staging().bytes(), budget);

    uint64_t read = 0;
    uint64_t end = 0;
    std::vector<uint64_t> put_bytes(shape.devices);
    for (const Block& block : BlocksOf(host)) {
      const uint64_t first_page = RoundDown(block.range.begin, kPageBytes);
      ASSERT_GE(first_page, end);
      end = RoundUp(block.range.end, kPageBytes);
      ASSERT_LE(end - first_page, host.staging().block_bytes);
      read += block.range.size();
      for (const Put& put : block.puts) {
        ASSERT_GE(put.copy.from, block.range.begin);
        ASSERT_LE(put.copy.SourceHull().end, block.range.end);
        put_bytes[put.device] += put.copy.bytes();
      }
    }
    ASSERT_EQ(read, host.storage_bytes());
    const Placement placement(host);
    for (uint32_t device = 0; device < shape.devices; ++device) {
      ASSERT_EQ(put_bytes[device], host.devices()[device].weight_bytes);
      for (uint32_t target = 0; target < tensors.size(); ++target) {
        const uint64_t alignment =
            shape.kind == DeviceKind::kCuda ? 256 : DTypeBits(plan.ShardSpecOf(target).dtype) / 8;
        ASSERT_EQ(placement.Offset(target, device) % alignment, 0U);
      }
    }
  }
}

TEST(HostPlan, MoreGpusGetMoreLanesWithinTheSameStaging) {
  const auto manifest = std::make_shared<const Manifest>(ManifestOf({{"w", {1024, kMiB}}}));
  const auto staging_of = [&](HostShape host) {
    Sharding sharding = ApplyLayout(*manifest, *PresetLayout("fsdp"), "", host.devices).value();
    const Plan plan = Plan::Create(manifest, std::move(sharding), {host}, {}).value();
    return HostPlan::Create(plan, 0).value().staging();
  };
  for (const auto& [gpus, lanes] : {std::pair(1U, 16U), {2, 32}, {3, 48}, {4, 64}, {8, 64}}) {
    const Staging staging = staging_of({DeviceKind::kCuda, gpus});
    EXPECT_EQ(staging.lanes, lanes);
    EXPECT_GE(staging.slots, 2 * lanes);
    EXPECT_LE(staging.bytes(), 256 * kMiB);
  }
  EXPECT_EQ(staging_of({DeviceKind::kCpu, 8}).lanes, 16U);
}

}  // namespace
}  // namespace weightlift
