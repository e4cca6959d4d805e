#include <algorithm>
#include <filesystem>
#include <random>

#include "absl/strings/str_format.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/checkpoint/scan_fixture.h"

namespace weightlift {
namespace {

// A scratch checkpoint in the form of torch's sharded saves.
class TorchSave : public ScanFixture {
 protected:
  struct Part {
    std::string name;
    Dims origin;
    Dims shape;
    DType dtype = DType::kU8;
  };

  static std::string FileName(int rank, int part = 1, int parts = 1) {
    return absl::StrFormat("shard-%05d-model-%05d-of-%05d.safetensors", rank, part, parts);
  }

  void Save(std::string_view file, const std::vector<Part>& parts) const {
    std::vector<TestTensor> tensors;
    Names records;
    for (const Part& part : parts) {
      tensors.push_back({part.name, part.dtype, part.shape,
                         std::string(ElementCount(part.shape) * DTypeBits(part.dtype) / 8, 'x')});
      records.push_back(absl::StrFormat(R"(\"%s\": {\"saved_offsets\": %s})", part.name,
                                        FormatDims(part.origin)));
    }
    folder_.Write(file,
                  EncodeSafetensors(tensors, absl::StrCat(R"({"DCP_SHARDING_INFO": "{)",
                                                          absl::StrJoin(records, ","), "}\"}")));
  }
};

TEST_F(TorchSave, JoinsPiecesWithEmptyOnesScalarsAndWholeTensors) {
  Save(FileName(1), {{"w", {0, 0}, {2, 3}}, {"scalar", {}, {}}, {"none", {0, 0}, {0, 4}}});
  Save(FileName(2), {{"w", {2, 0}, {1, 3}}, {"whole", {0}, {5}}});
  Save(FileName(3), {{"w", {3, 0}, {0, 3}}});
  ExpectRefused({"3 ranks", "--files N"});
  options_.files = 3;
  ExpectLoads({"w", "scalar", "none", "whole"});
  WL_ASSERT_OK_AND_ASSIGN(const Scan scan, ScanAt());
  WL_ASSERT_OK_AND_ASSIGN(const Manifest copy, DecodeManifest(EncodeManifest(scan.manifest)));
  const StoredTensor& w = copy.tensors()[0];
  EXPECT_EQ(w.shape, Dims({3, 3}));
  ASSERT_EQ(w.pieces.size(), 2);
  EXPECT_EQ(w.pieces[1].origin, Dims({2, 0}));
  EXPECT_EQ(w.pieces[1].shape, Dims({1, 3}));
  EXPECT_EQ(w.pieces[1].file, 1);
}

TEST_F(TorchSave, RenamedFilesAreStillInDoubt) {
  Save("rank0.safetensors", {{"w", {0, 0}, {2, 4}}});
  ExpectRefused({"sharded torch save"}, "rank0.safetensors");
  options_.accept_doubt = true;
  EXPECT_THAT(ScanAt()->doubt, IsError(absl::StatusCode::kInvalidArgument, "--files N"));
}

TEST_F(TorchSave, OffsetsOfF4CountPairs) {
  Save(FileName(1), {{"w", {0}, {4}, DType::kF4}});
  Save(FileName(2), {{"w", {2}, {4}, DType::kF4}});
  options_.files = 2;
  WL_ASSERT_OK_AND_ASSIGN(const Scan scan, ScanAt());
  EXPECT_EQ(scan.manifest.tensors()[0].shape, Dims({8}));
}

TEST_F(TorchSave, AnIndexDoesNotHideOtherRanks) {
  Save(FileName(1), {{"w", {0}, {2}}});
  Save(FileName(2), {{"w", {2}, {2}}});
  PutIndex(R"("w": ")" + FileName(1) + "\"");
  options_.files = 2;
  WL_ASSERT_OK_AND_ASSIGN(const Scan scan, ScanAt());
  EXPECT_EQ(scan.manifest.tensors()[0].shape, Dims({4}));
}

TEST_F(TorchSave, AnIndexProvesItWholeByItsSizeOrByNamingTheLastRank) {
  Save(FileName(1), {{"w", {0}, {2}}});
  Save(FileName(2), {{"w", {2}, {2}}});
  PutIndex(R"("w": ")" + FileName(1) + "\"");
  ExpectRefused({"may be missing files"});
  PutIndex(R"("w": ")" + FileName(2) + "\"");
  ExpectLoads({"w"});
  folder_.Write("model.safetensors.index.json",
                R"({"metadata": {"total_size": 4}, "weight_map": {"w": ")" + FileName(1) + "\"}}");
  ExpectLoads({"w"});
  std::filesystem::remove(Path(FileName(2)));
  ExpectRefused({"counts 4 bytes"});
}

TEST_F(TorchSave, GapNamesTheMissingRank) {
  Save(FileName(1), {{"w", {0}, {2}}});
  Save(FileName(3), {{"w", {4}, {2}}});
  ExpectRefused({"'w'", "gap", "shard-00002"});
}

TEST_F(TorchSave, GapBeforeAnEmptyPiece) {
  Save(FileName(1), {{"w", {0}, {1}}});
  Save(FileName(3), {{"w", {2}, {0}}});
  ExpectRefused({"gap"});
}

TEST_F(TorchSave, LastRankOfAGridMissing) {
  for (int i = 0; i < 3; ++i) Save(FileName(i + 1), {{"w", {i / 2U, i % 2U}, {1, 1}}});
  ExpectRefused({"3 of the 4 elements"});
}

TEST_F(TorchSave, OnePartOfTheLastRankMissing) {
  for (int i = 0; i < 4; ++i) {
    const Dims origin = {static_cast<uint64_t>(i)};
    Save(FileName(i + 1, 1, 2), {{"v", origin, {1}}});
    if (i < 3) Save(FileName(i + 1, 2, 2), {{"w", origin, {1}}});
  }
  ExpectRefused({"'w'", "part 2 of shard-00004"});
  Save(FileName(3, 2, 2), {{"w", {2}, {0}}});
  options_.files = 7;
  ExpectLoads({"v", "w"});
}

TEST_F(TorchSave, Overlap) {
  Save(FileName(1), {{"w", {0}, {3}}});
  Save(FileName(2), {{"w", {2}, {3}}});
  ExpectRefused({"'w'", "overlap", FileName(1), FileName(2)});
}

TEST_F(TorchSave, ScalarLeftFromAnotherSave) {
  Save(FileName(1), {{"step", {}, {}}});
  Save(FileName(2), {{"step", {}, {}}});
  ExpectRefused({"'step'", "overlap"});
}

TEST_F(TorchSave, MismatchedDTypes) {
  Save(FileName(1), {{"w", {0}, {2}, DType::kF16}});
  Save(FileName(2), {{"w", {2}, {2}, DType::kF32}});
  ExpectRefused({"'w'", "F16", "F32"});
}

TEST_F(TorchSave, OffsetsThatDoNotFit) {
  for (const Dims& origin : {Dims{0, 0}, Dims{~uint64_t{0}}, Dims{uint64_t{1} << 62}}) {
    Save(FileName(1), {{"w", origin, {2}}});
    ExpectRefused({"'w'", "saved_offsets"});
  }
}

TEST_F(TorchSave, PathOfOneRank) {
  Save(FileName(1), {{"w", {0}, {2}}});
  Save(FileName(2), {{"w", {2}, {2}}});
  ExpectRefused({"one rank's pieces"}, FileName(1));
}

TEST_F(TorchSave, RanksOverwroteOneFile) {
  Save("model.safetensors", {{"w", {0}, {2}}});
  folder_.Write("model.safetensors.index.json",
                R"({"metadata": {"total_size": 4}, "weight_map": {"w": "model.safetensors"}})");
  ExpectRefused({"save_distributed=True"});
}

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

absl::Status Create(std::vector<StoredTensor> tensors) {
  return Manifest::Create({{.name = "f", .size = 1 << 30, .header_bytes = 8}}, std::move(tensors))
      .status();
}

StoredTensor Plain(std::string name, uint64_t offset, uint32_t file = 0) {
  return {std::move(name), DType::kU8, {4}, {{file, offset, {0}, {4}}}};
}

TEST(Manifest, RefusesWhatBreaksItsPromises) {
  WL_EXPECT_OK(Create({Plain("a", 12), Plain("b", 8)}));
  EXPECT_THAT(Create({Plain("a", 8), Plain("a", 12)}), IsError(kInvalid, "two tensors"));
  EXPECT_THAT(Create({Plain("a", 8), Plain("b", 11)}), IsError(kInvalid, "share bytes"));
  EXPECT_THAT(Create({Plain("a", 7)}), IsError(kInvalid, "outside the data"));
  EXPECT_THAT(Create({Plain("a", (1 << 30) - 3)}), IsError(kInvalid, "outside the data"));
  EXPECT_THAT(Create({Plain("a", 8, 1)}), IsError(kInvalid, "no file"));
  EXPECT_THAT(Create({{"a", DType::kF4, {1}, {{0, 8, {0}, {1}}}}}), IsError(kInvalid, "whole"));
  EXPECT_THAT(Create({{"a", DType::kU8, {1ULL << 60}, {}}}), IsError(kInvalid, "overflows"));
  EXPECT_THAT(DecodeManifest("\xff"), IsError(kInvalid, "malformed"));
}

// Cuts a box at random into 1,024 pieces, then moves or removes one.
TEST(Manifest, AcceptsExactlyTheTilings) {
  for (int seed = 0; seed < Rounds(30); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Dims shape = {40, 30, 20};
    StoredTensor tensor = {"w", DType::kU8, shape, {{0, 8, {0, 0, 0}, shape}}};
    while (tensor.pieces.size() < 1024) {
      Piece& piece = tensor.pieces[random() % tensor.pieces.size()];
      const size_t d = random() % 3;
      if (piece.shape[d] == 1) continue;
      Piece rest = piece;
      piece.shape[d] = 1 + random() % (piece.shape[d] - 1);
      rest.origin[d] += piece.shape[d];
      rest.shape[d] -= piece.shape[d];
      rest.offset = 8 + tensor.pieces.size() * ElementCount(shape);
      tensor.pieces.push_back(rest);
    }
    WL_EXPECT_OK(Create({tensor}));
    Piece& last = tensor.pieces.back();
    --*std::ranges::max_element(last.origin);
    EXPECT_THAT(Create({tensor}), IsError(kInvalid, "overlap"));
    tensor.pieces.pop_back();
    EXPECT_THAT(Create({tensor}), IsError(kInvalid, "gap"));
  }
}

}  // namespace
}  // namespace weightlift
