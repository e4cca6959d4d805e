#include "loader/layout/rule_testing.h"

namespace weightlift {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

TEST(Heads, FewerThanDevicesAreRepeatedSegmentBySegment) {
  const char* const split = R"({"axes": ["tp"], "segments": [8, 4], "granule": 2, "repeat": true})";
  EXPECT_THAT(
      Boxes(Split({12}, split, "", 4), 4),
      ElementsAre("[0]+[2][8]+[2]", "[2]+[2][8]+[2]", "[4]+[2][10]+[2]", "[6]+[2][10]+[2]"));
  EXPECT_THAT(Split({12}, split, "", 3), Refused("3 devices cannot share equally"));
  EXPECT_THAT(Split({12}, R"({"axes": ["tp"], "granule": 2, "even": true})", "", 4),
              Refused("the tp sizes that work are 1, 2, 3, 6"));
}

TEST(Blocks, AreCutWhereTheirWeightIsOrRefused) {
  const char* const ragged = R"({"axes": ["tp"], "segments": [15], "block": 4})";
  EXPECT_THAT(Boxes(Split({4}, ragged, "", 2), 2), ElementsAre("[0]+[2]", "[2]+[2]"));
  EXPECT_THAT(Split({5}, ragged, "", 2), Refused("or 4 blocks of 4, but"));
  EXPECT_THAT(Split({144}, R"({"axes": ["tp"], "block": 128, "even": true})", "", 32),
              Refused("576 each, which blocks of 128 do not divide; the tp sizes that work are 1, "
                      "2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 36, 48, 72, 144"));
  EXPECT_THAT(Split({4}, R"({"axes": ["tp"], "segments": [2, 14], "block": 4})", "", 2),
              Refused("do not divide"));
}

TEST(Blocks, SuggestedSizesSuitEveryTensor) {
  EXPECT_THAT(Apply({{"a", {12}}, {"b", {18}}},
                    R"({"match": ".*", "split": [{"axes": ["tp"], "even": true}]})", "", 5),
              IsError(absl::StatusCode::kInvalidArgument, "work are 1, 2, 3, 6"));
}

TEST(Place, DealsRangesAndOptionalAxesMayBeMissing) {
  const v1::Layout layout = ParseLayout(R"-({"optional_axes": ["tp", "pp"], "rules": [
      {"match": "l(\\d)", "optional": true, "place": [{"axis": "pp", "at": ["\\1"], "of": 3}]},
      {"match": "tied", "optional": true, "place": [{"axis": "pp", "at": ["0", "-1"]}]}]})-")
                                .value();
  const auto holders = [&](const char* name, const char* mesh, uint32_t devices) {
    const ShardSpec spec =
        ApplyLayout(ManifestOf({{name, {2}}}), layout, mesh, devices).value().shard_specs[0];
    std::string found;
    for (uint32_t device = 0; device < devices; ++device) found += spec.IsOn(device) ? "x" : "-";
    return found;
  };
  EXPECT_EQ(holders("l1", "pp=2,dp=2", 4), "xx--");
  EXPECT_EQ(holders("l2", "dp=2,pp=2", 4), "-x-x");
  EXPECT_EQ(holders("tied", "pp=3", 3), "x-x");
  EXPECT_EQ(holders("l2", "", 2), "xx");
  EXPECT_THAT(ApplyLayout(ManifestOf({{"l0", {2}}}), layout, "pp=4", 4).value().warnings,
              testing::Contains(HasSubstr("from coordinate 3 on get none")));
  EXPECT_THAT(ApplyLayout(ManifestOf({{"l3", {2}}}), layout, "", 2), Refused("from 0 to 2"));
  EXPECT_THAT(ApplyLayout(ManifestOf({{"l0", {2}}}), layout, "t=2", 2).value().warnings,
              testing::Contains(HasSubstr("none of the axes tp, pp")));
}

TEST(Join, PartsBecomePiecesOfOneTensor) {
  const char* const rule =
      R"-({"match": "(\\d)\\.(a|b)", "rename": "all", "stack": {"index": "\\1"},
      "concat": {"dim": 1, "part": "\\2", "order": ["b", "a"]},
      "split": [{"dim": 1, "axes": ["x"]}]})-";
  const auto joined = Apply({{"1.a", {2}}, {"0.a", {2}}, {"0.b", {4}}, {"1.b", {4}}}, rule, "", 2);
  EXPECT_THAT(Boxes(joined, 2),
              ElementsAre("[0, 0]+[2, 2][0, 4]+[2, 1]", "[0, 2]+[2, 2][0, 5]+[2, 1]"));
  ASSERT_EQ(joined.value().targets.size(), 1U);
  EXPECT_THAT(joined->targets[0].made->pieces.back().origin, ElementsAre(1, 4));

  EXPECT_THAT(Apply({{"0.a", {2}}}, rule, "", 2), Refused("its part 'b' of index 0"));
  EXPECT_THAT(Apply({{"1.a", {2}}, {"1.b", {2}}}, rule, "", 2), Refused("of index 0"));
  EXPECT_THAT(Apply({{"0.a", {2, 3}}, {"0.b", {2, 4}}}, rule, "", 2), Refused("but '0.a' is"));
  EXPECT_THAT(Apply({{"0.a", {2}}, {"0.b", {2}}, {"all", {1}}}, rule, "", 2),
              Refused("keeps that"));
  EXPECT_THAT(Apply({{"a", {2}}, {"b", {2}}}, R"({"match": ".", "rename": "c"})", "", 1),
              Refused("the same place"));
}

TEST(Dtype, LeavesPackedBitsInFloatTensorsAlone) {
  const Manifest manifest = ManifestOf({{"l.weight", {4}},
                                        {"l.weight.absmax", {2}},
                                        {"l.weight.quant_map", {3}},
                                        {"m.weight._data", {4}, DType::kI8},
                                        {"m.weight._scale", {1}},
                                        {"l.bias", {5}},
                                        {"logit_scale", {1}}});
  const Sharding sharding = ApplyLayout(manifest, {}, "", 1, {DType::kF16}).value();
  std::vector<std::string> cast;
  for (const Target& target : sharding.targets) {
    if (sharding.shard_specs[target.spec].dtype == DType::kF16)
      cast.push_back(target.In(manifest).name);
  }
  EXPECT_THAT(cast, ElementsAre("l.bias", "logit_scale"));
}

TEST(RuleFile, WhatIsEmittedReadsBackTheSame) {
  const v1::Layout layout = ParseLayout(R"-({"version": 1, "optional_axes": ["tp"], "rules": [
      {"match": "(\"a\\.)", "rename": "\\1", "stack": {"index": "0", "count": 1}, "dtype": "keep",
       "split": [{"axes": ["tp"], "segments": ["18446744073709551615"]}]},
      {"match": ".*", "warn_over_bytes": 0}]})-")
                                .value();
  EXPECT_EQ(ParseLayout(FormatLayout(layout)).value().SerializeAsString(),
            layout.SerializeAsString());
}

}  // namespace
}  // namespace weightlift
