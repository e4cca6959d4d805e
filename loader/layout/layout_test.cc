#include "absl/strings/str_cat.h"
#include "base/testing.h"
#include "loader/layout/apply.h"
#include "loader/layout/boxes.h"
#include "loader/layout/rule_testing.h"
#include "loader/layout/rules.h"
#include "loader/layout/testing.h"

namespace weightlift {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

TEST(Split, UnevenChunksLeaveTheLastShortOrEmpty) {
  EXPECT_THAT(Boxes(Split({5}, R"({"axes": ["x"]})", "", 4), 4),
              ElementsAre("[0]+[2]", "[2]+[2]", "[4]+[1]", ""));
}

TEST(Split, AxesOfOneDimensionSplitInTurn) {
  EXPECT_THAT(Boxes(Split({10}, R"({"axes": ["a", "b"]})", "a=2,b=2", 4), 4),
              ElementsAre("[0]+[3]", "[3]+[2]", "[5]+[3]", "[8]+[2]"));
  EXPECT_THAT(Boxes(Split({10}, R"({"axes": ["b", "a"]})", "a=2,b=2", 4), 4),
              ElementsAre("[0]+[3]", "[5]+[3]", "[3]+[2]", "[8]+[2]"));
}

TEST(Split, SeveralDimensionsAtOnce) {
  EXPECT_THAT(
      Boxes(Split({2, 6}, R"({"dim": -1, "axes": ["a"]}, {"axes": ["b"]})", "a=2,b=2", 4), 4),
      ElementsAre("[0, 0]+[1, 3]", "[1, 0]+[1, 3]", "[0, 3]+[1, 3]", "[1, 3]+[1, 3]"));
}

TEST(Split, SegmentsAreCutByThemselvesInGranules) {
  EXPECT_THAT(Boxes(Split({16}, R"({"axes": ["x"], "segments": [12, 4], "granule": 4})", "", 2), 2),
              ElementsAre("[0]+[8][12]+[4]", "[8]+[4]"));
}

TEST(Split, RefusesWhatDoesNotSuitTheTensor) {
  EXPECT_THAT(Split({4}, R"({"dim": 1, "axes": ["x"]})", "", 2),
              Refused("'w' of shape [4]: it has no dimension 1"));
  EXPECT_THAT(Split({10}, R"({"axes": ["x"], "granule": 4})", "", 2), Refused("inside a granule"));
  EXPECT_THAT(Split({8}, R"({"axes": ["x"], "segments": [2, 6], "granule": 4})", "", 2),
              Refused("a segment of dimension 0"));
  EXPECT_THAT(Split({8}, R"({"axes": ["x"], "segments": [9, "18446744073709551615"]})", "", 2),
              Refused("add up to"));
  EXPECT_THAT(Split({8}, R"({"axes": ["a"]}, {"dim": -1, "axes": ["b"]})", "a=2,b=1", 2),
              Refused("split twice"));
}

TEST(Mesh, MustMatchTheJobAndTheRules) {
  const char* const split = R"({"axes": ["a", "b"]})";
  EXPECT_THAT(Split({8}, split, "", 4), Refused("a=N,b=N"));
  EXPECT_THAT(Split({8}, split, "a=4", 4), Refused("axis 'b'"));
  EXPECT_THAT(Split({8}, split, "a=4,b=2", 4), Refused("has 8 devices, but the job has 4"));
  EXPECT_THAT(Split({8}, split, "a=2,a=2", 4), Refused("twice"));
  EXPECT_THAT(Split({8}, split, "a=65536,b=65536", 4), Refused("over the limit"));
  for (const char* mesh : {"a", "a=0", "=4", "a=-4", "a=4,", "a=2x2"}) {
    EXPECT_THAT(Split({8}, split, mesh, 4), Refused("such as")) << mesh;
  }
}

TEST(Rules, TheFirstWholeMatchWins) {
  WL_ASSERT_OK_AND_ASSIGN(const Sharding sharding, Apply({{"a.w", {4}}, {"b.w", {4}}, {"c", {4}}},
                                                         R"({"match": "a\\..*", "skip": true},
      {"match": ".*\\.w", "split": [{"axes": ["x"]}]})",
                                                         "", 2));
  ASSERT_EQ(sharding.targets.size(), 2U);
  EXPECT_THAT(sharding.shard_specs[sharding.targets[0].spec].ShardOn(1).shape, ElementsAre(2));
  EXPECT_THAT(sharding.shard_specs[sharding.targets[1].spec].ShardOn(1).shape, ElementsAre(4));
}

TEST(Rules, AnIdleRuleIsRefusedUnlessItMayBe) {
  const auto after_one = [](std::string_view rule) {
    return Apply({{"b.w", {4}}}, absl::StrCat(R"({"match": ".*\\.w"}, )", rule), "", 2);
  };
  EXPECT_THAT(after_one(R"({"match": "b.w"})"),
              IsError(absl::StatusCode::kInvalidArgument,
                      "rule 2 ('b.w') matches no tensor that an earlier"));
  EXPECT_THAT(after_one(R"({"match": "b"})"),
              IsError(absl::StatusCode::kInvalidArgument, "rule 2 ('b') matches no tensor;"));
  EXPECT_THAT(after_one(R"({"match": "c", "warn_over_bytes": 1})"),
              IsError(absl::StatusCode::kInvalidArgument, "rule 2"));
  EXPECT_THAT(after_one(R"({"match": ".*"}, {"match": ".*", "min_dims": 1})"),
              IsError(absl::StatusCode::kInvalidArgument, "rule 3"));
  for (const std::string_view rule : {R"({"match": "b", "optional": true})", R"({"match": ".*"})",
                                      R"({"match": "c.*", "warn_over_bytes": 1})"}) {
    WL_ASSERT_OK_AND_ASSIGN(const Sharding sharding, after_one(rule));
    EXPECT_THAT(sharding.warnings, ElementsAre());
  }
}

TEST(Rules, FsdpSplitsEveryNameAndReplicatesScalars) {
  WL_ASSERT_OK_AND_ASSIGN(const Sharding sharding,
                          ApplyLayout(ManifestOf({{"two\nlines", {4, 3}}, {"scalar", {}}}),
                                      PresetLayout("fsdp").value_or(v1::Layout()), "", 2));
  EXPECT_EQ(sharding.mesh, "fsdp=2");
  EXPECT_THAT(sharding.shard_specs[0].ShardOn(1).shape, ElementsAre(2, 3));
  EXPECT_EQ(sharding.shard_specs[1].BytesOf(sharding.shard_specs[1].ShardOn(1)), 4U);
  EXPECT_THAT(sharding.warnings, IsEmpty());
}

TEST(RuleFile, OpensAsWindowsSavesIt) {
  WL_ASSERT_OK_AND_ASSIGN(const v1::Layout layout,
                          ParseLayout("\xef\xbb\xbf{\r\n\"rules\": [{\"match\": \"w\"}]}\r\n"));
  EXPECT_EQ(layout.rules(0).match(), "w");
  std::string utf16 = "\xff\xfe";
  for (const char c : std::string("{\"rules\": [{\"match\": \"\xe9\"}]}")) utf16.append({c, 0});
  WL_ASSERT_OK_AND_ASSIGN(const v1::Layout wide, ParseLayout(utf16));
  EXPECT_EQ(wide.rules(0).match(), "\xc3\xa9");
}

TEST(RuleFile, NamesEachMistake) {
  const std::vector<std::pair<std::string, const char*>> mistakes = {
      {"", "not valid JSON"},
      {std::string("{\0}\0", 4), "UTF-16 or UTF-32 with no byte order mark"},
      {std::string("\xff\xfe{\0}", 5), "not valid UTF-16"},
      {"{\n\"rules\": [],\n}", "not valid JSON at line 3, column 1"},
      {R"({"version": NaN})", "'version' in the layout must be a whole number"},
      {R"({"rules": [{"match": "w", "skip": "all"}]})", "must be true or false, not 'all'"},
      {R"({"rules": [{"match": "w", "concat": {"order": ["a", 2]}}]})",
       "'order' in 'concat' of rule 1 must be text in double quotes, not 2"},
      {R"({"rules": [{"match": "a\.b"}]})", "not valid JSON"},
      {"[]", "not a JSON object"},
      {R"({"rules": [3]})", "rule 1 must be a JSON object"},
      {R"({"version": 2, "novel": 1})", "version 2"},
      {R"({"rules": [], "rules": []})", "given twice"},
      {R"({"rules": [{"match": "w", "split": [{"axis": "x"}]}]})",
       "split 1 of rule 1 has the unknown field 'axis'"},
      {R"({"rules": [{"match": "w", "split": [{"axes": "x"}]}]})", "must be a list"},
      {R"({"rules": [{"match": "w", "split": [{"dim": null, "axes": ["x"]}]}]})", "is null"},
      {R"({"rules": [{"match": "w", "split": [{"dim": 0.5, "axes": ["x"]}]}]})",
       "'dim' in split 1 of rule 1 must be a whole number"},
      {R"({"rules": [{"match": "w", "split": [{"dim": 0}]}]})", "no 'axes'"},
      {R"({"rules": [{"match": "w", "split": [{"axes": ["x", "x"]}]}]})", "'x' twice"},
      {R"({"rules": [{"match": "w", "split": [{"axes": ["x"], "granule": 0}]}]})", "at least 1"},
      {R"({"rules": [{"match": "w", "skip": true, "split": [{"axes": ["x"]}]}]})", "both"},
      {R"({"rules": [{"match": "*.bias"}]})", "rule 1 ('*.bias'): it is not an RE2 pattern"},
      {R"({"rules": [{"skip": true}]})", "no 'match'"},
  };
  for (const auto& [json, cause] : mistakes) EXPECT_THAT(ParseLayout(json), Refused(cause)) << json;
}

TEST(Boxes, GiveShardsAsListedAndMustFitTheCheckpoint) {
  const Manifest manifest = ManifestOf({{"skipped", {2}}, {"w", {6}}});
  internal::Boxes good;
  internal::Boxes::Kind& kind = *good.add_kinds();
  kind.add_tensors(1);
  kind.add_shards();
  internal::Boxes::Box& box = *kind.add_shards()->add_boxes();
  box.set_dtype("F32");
  box.add_offsets(2);
  box.add_shape(4);
  WL_ASSERT_OK_AND_ASSIGN(const Sharding sharding, ApplyBoxes(manifest, good, 2));
  ASSERT_EQ(sharding.targets.size(), 1);
  EXPECT_TRUE(sharding.shard_specs[0].ShardOn(0).fills.empty());
  EXPECT_EQ(sharding.shard_specs[0].ShardOn(1).fills.at(0).from, Dims{2});

  const auto box_of = [](auto& k) { return k.mutable_shards(1)->mutable_boxes(0); };
  const std::vector<std::pair<std::function<void(internal::Boxes::Kind&)>, std::string>> cases = {
      {[](auto& k) { k.set_tensors(0, 2); }, "not of this checkpoint"},
      {[](auto& k) { k.add_tensors(0); }, "not of this checkpoint"},
      {[](auto& k) { k.add_tensors(1); }, "twice"},
      {[](auto& k) { k.add_shards(); }, "these devices"},
      {[&](auto& k) { box_of(k)->set_dtype("I8"); }, "cannot cast F32 to I8"},
      {[&](auto& k) { box_of(k)->add_strides(0); }, "cannot have the strides"},
      {[&](auto& k) { box_of(k)->set_offsets(0, 3); }, "does not lie within"},
      {[&](auto& k) { box_of(k)->set_shape(0, UINT64_MAX); }, "does not lie within"},
  };
  for (const auto& [spoil, message] : cases) {
    internal::Boxes boxes = good;
    spoil(*boxes.mutable_kinds(0));
    EXPECT_THAT(ApplyBoxes(manifest, boxes, 2),
                IsError(absl::StatusCode::kInvalidArgument, message));
  }
}

}  // namespace
}  // namespace weightlift
