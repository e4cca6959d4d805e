#include <unistd.h>

#include <filesystem>

#include "absl/strings/str_format.h"
#include "loader/checkpoint/scan_fixture.h"

namespace weightlift {
namespace {

using Folder = ScanFixture;
using Indexed = ScanFixture;
using Variant = ScanFixture;
using HubCache = ScanFixture;

TEST_F(Folder, SeriesOfEverySpellingLoadWithoutAnIndex) {
  const std::vector<Names> spellings = {
      {"model-00001-of-00002", "model-00002-of-00002"},
      {"model-00000-of-00001", "model-00001-of-00001"},
      {"model.safetensors-00001-of-00002", "model.safetensors-00002-of-00002"},
      {"Net2.5-7B_1_of_2", "Net2.5-7B_2_of_2"}};
  for (const Names& pair : spellings) {
    SCOPED_TRACE(pair[0]);
    Put(pair[0] + "/" + pair[0] + ".safetensors", {"a"});
    Put(pair[0] + "/" + pair[1] + ".safetensors", {"b"});
    ExpectLoads({"a", "b"}, "", pair[0]);
  }
}

TEST_F(Folder, ASeriesThatCouldHaveLostItsEndNeedsACount) {
  const std::vector<Names> spellings = {{"model-00000-of-00002", "model-00001-of-00002"},
                                        {"weights.00", "weights.01"},
                                        {"part1", "part2"},
                                        {"model-1", "model-2"}};
  for (const Names& pair : spellings) {
    SCOPED_TRACE(pair[0]);
    const std::string first = pair[0] + "/" + pair[0] + ".safetensors";
    Put(first, {"a"});
    options_.files.reset();
    ExpectRefused({}, pair[0]);
    Put(pair[0] + "/" + pair[1] + ".safetensors", {"b"});
    ExpectRefused({"may be missing files", "--files N"}, pair[0]);
    WL_EXPECT_OK(ScanAt(first));
    for (const uint32_t wrong : {0, 1, 3}) {
      options_.files = wrong;
      ExpectRefused({"2 weight files", absl::StrCat("--files says ", wrong)}, pair[0]);
    }
    options_.files = 2;
    ExpectLoads({"a", "b"}, "", pair[0]);
  }
}

TEST_F(Folder, AVersionInANameIsNoShardNumber) {
  for (const std::string name : {"gpt2", "flux1", "model_v1", "lora-000008"}) {
    Put(absl::StrCat(name, "/", name, ".safetensors"), {"a"});
    ExpectLoads({"a"}, "", name);
  }
}

TEST_F(Folder, ThousandsOfFiles) {
  for (int i = 1; i <= 2000; ++i) {
    Put(absl::StrFormat("model-%05d-of-02000.safetensors", i), {absl::StrCat(i)});
  }
  WL_ASSERT_OK_AND_ASSIGN(const Scan scan, ScanAt());
  EXPECT_EQ(scan.manifest.tensors().size(), 2000);
}

TEST_F(Folder, MissingShardIsNamed) {
  Put("model-00001-of-00003.safetensors", {"a"});
  ExpectRefused({"model-00002-of-00003.safetensors", "1 more"});
}

TEST_F(Folder, GapInAnUncountedSeries) {
  Put("part_1.safetensors", {"a"});
  Put("part_3.safetensors", {"b"});
  ExpectRefused({"part_2.safetensors"});
}

TEST_F(Folder, TrainingStepsAreNoShards) {
  Put("model_500.safetensors", {"a"});
  ExpectLoads({"a"}, "if that is a shard");
  Put("model_1000.safetensors", {"a"});
  ExpectRefused({"several sets", "model_500", "model_1000"});
}

TEST_F(Folder, TwoSeries) {
  Put("model-00001-of-00001.safetensors", {"a"});
  Put("model-00001-of-00002.safetensors", {"b"});
  Put("model-00002-of-00002.safetensors", {"c"});
  ExpectRefused({"several sets", "of-00001", "of-00002"});
}

TEST_F(Folder, MainWeightsWinOverOtherSets) {
  Put("adapter_model.safetensors", {"lora"});
  Put("consolidated.safetensors", {"c"});
  Put("model.safetensors", {"a"});
  ExpectLoads({"a"}, "'adapter_model.safetensors' and 'consolidated.safetensors'");
}

TEST_F(Folder, AnOptimisersIndexDoesNotOutrankTheModel) {
  Put("model.safetensors", {"a"});
  Put("optimizer.safetensors", {"moment"});
  folder_.Write("optimizer.safetensors.index.json",
                R"({"weight_map": {"moment": "optimizer.safetensors"}})");
  ExpectLoads({"a"}, "'optimizer.safetensors'");
}

TEST_F(Folder, LooseFilesAreMergedAloudUnlessTheyClash) {
  Put("head.safetensors", {"a"});
  Put("body.safetensors", {"b"});
  ExpectLoads({"a", "b"}, "loaded as one checkpoint");
  Put("tail.safetensors", {"b"});
  ExpectRefused({"'b'", "body.safetensors", "tail.safetensors"});
}

TEST_F(Folder, HiddenFilesAreIgnored) {
  Put("Net2.1-v1.5.safetensors", {"a"});
  folder_.Write("._Net2.1-v1.5.safetensors", "attributes");
  folder_.Write("._model.safetensors.index.json", "attributes");
  ExpectLoads({"a"}, "", "//");
}

TEST_F(Folder, OneShardOfManyLoadsWithAWarning) {
  Put("model-00002-of-00007.safetensors", {"a"});
  ExpectLoads({"a"}, "one shard of 7", "model-00002-of-00007.safetensors");
}

TEST_F(Folder, UnfinishedDownloads) {
  Put("a/model.safetensors.incomplete", {"a"});
  ExpectRefused({"model.safetensors is incomplete"}, "a");
  Put("b/model.safetensors", {"a"});
  folder_.Write("b/model.safetensors.part", "left over");
  ExpectLoads({"a"}, "", "b");
  folder_.Write("b/model.safetensors.aria2", "");
  ExpectRefused({".aria2"}, "b/model.safetensors");
  folder_.Write("c/.cache/huggingface/download/0a.incomplete", "");
  ExpectRefused({"incomplete"}, "c");
}

TEST_F(Folder, DiffusersPipelineListsItsComponents) {
  folder_.Write("model_index.json", "{}");
  Put("unet/diffusion_pytorch_model.safetensors", {"a"});
  Put("text_encoder/model.fp16.safetensors", {"b"});
  ExpectRefused({"diffusers", "'text_encoder' and 'unet'"});
  Put("all-in-one.safetensors", {"c"});
  ExpectLoads({"c"}, "'unet'");
}

TEST_F(Folder, OtherFormatsAreNamed) {
  const std::vector<Names> cases = {{"pytorch_model.bin", "pickle"},
                                    {"__0_0.distcp", "HuggingFaceStorageWriter"},
                                    {"100/_CHECKPOINT_METADATA", "Orbax"},
                                    {"q4.gguf", "GGUF"},
                                    {"config.json", "only 'config.json'"}};
  for (size_t i = 0; i < cases.size(); ++i) {
    folder_.Write(absl::StrCat(i, "/", cases[i][0]), "x");
    ExpectRefused(cases[i], absl::StrCat(i));
  }
}

TEST_F(Folder, Empty) { ExpectRefused({"empty"}); }

TEST_F(Folder, UnreadableFile) {
  if (geteuid() == 0) GTEST_SKIP() << "root reads everything";
  Put("model.safetensors", {"a"});
  std::filesystem::permissions(Path("model.safetensors"), std::filesystem::perms::none);
  ExpectRefused({"model.safetensors", "read access"});
}

TEST_F(Folder, AModelIdIsPointedToItsAddress) {
  EXPECT_THAT(ScanCheckpoint(*storage_, "some-org/some-model", {}),
              IsError(absl::StatusCode::kNotFound, "hf://some-org/some-model"));
}

// The storage is local, so no request is made.
TEST_F(Folder, APageOfTheHubIsPointedToItsAddress) {
  for (const auto& [page, address] : {
           std::pair("https://huggingface.co/org/model/", "write hf://org/model"),
           {"https://huggingface.co/model/blob/v2/a.safetensors", "hf://model@v2/a.safetensors"},
       }) {
    EXPECT_THAT(ScanCheckpoint(*storage_, page, {}),
                IsError(absl::StatusCode::kInvalidArgument, address));
  }
  EXPECT_THAT(ScanCheckpoint(*storage_, "https://huggingface.co/org/model/resolve/v2/a", {}),
              IsError(absl::StatusCode::kNotFound, "resolve"));
}

TEST_F(Indexed, DecidesWhatLoads) {
  PutIndex(R"("a": "./x.safetensors", "b": "sub/y.safetensors", "a": "x.safetensors")");
  Put("x.safetensors", {"a", "extra1", "extra2"});
  Put("sub/y.safetensors", {"a", "b"});
  Put("consolidated.safetensors", {"c"});
  ExpectLoads({"a", "b"}, "2 tensors");
  ExpectLoads({"a", "b"}, "also holds 'consolidated.safetensors'");
  WL_ASSERT_OK_AND_ASSIGN(const Scan scan, ScanAt("model.safetensors.index.json"));
  EXPECT_EQ(scan.manifest.tensors()[1].name, "a");
  EXPECT_EQ(scan.manifest.files()[scan.manifest.tensors()[1].pieces[0].file].name, "x.safetensors");
}

TEST_F(Indexed, BesideASingleFile) {
  const std::vector<Names> spellings = {
      {"", "model.safetensors.index.json", "model.safetensors"},
      {"", "net.safetensors.index.json", "net.safetensors"},
      {"", "pytorch_model.safetensors.index.json", "model.safetensors"},
      {"fp16", "model.safetensors.index.fp16.json", "model.fp16.safetensors"}};
  for (size_t i = 0; i < spellings.size(); ++i) {
    SCOPED_TRACE(i);
    const std::string at = absl::StrCat(i, "/");
    const std::string& index = spellings[i][1];
    const std::string& single = spellings[i][2];
    options_.variant = spellings[i][0];
    PutIndex(R"("a": "x", "b": "sub/y")", at + index);
    Put(at + "x", {"a"});
    Put(at + "sub/y", {"b"});
    Put(at + single, {"new"});
    ExpectRefused({index, single, "earlier save"}, at);
    ExpectLoads({"a", "b"}, "", at + index);
    std::filesystem::remove(Path(at + "x"));
    ExpectRefused({index, single}, at);
    std::filesystem::remove(Path(at + "sub/y"));
    ExpectLoads({"new"}, "all of its files are gone", at);
  }
}

TEST_F(Indexed, ShardsThatAreArrivingAreNotGone) {
  PutIndex(R"("a": "model-00001-of-00001.safetensors")");
  folder_.Write("model-00001-of-00001.safetensors.incomplete", "");
  Put("model.safetensors", {"old"});
  ExpectRefused({"holds both"});
}

TEST_F(Indexed, OfTheSingleFile) {
  PutIndex(R"("a": "model.safetensors")");
  Put("model.safetensors", {"a"});
  ExpectLoads({"a"});
}

TEST_F(Folder, TheConfigDecides) {
  const auto configure = [&](std::string_view value) {
    folder_.Write("config.json",
                  absl::StrCat(R"({"limit": Infinity, "transformers_weights": )", value, "}"));
  };
  Put("sub/other.safetensors", {"other"});
  configure(R"("./sub/other.safetensors")");
  ExpectLoads({"other"});
  Put("model.safetensors", {"single"});
  ExpectLoads({"other"});
  ExpectLoads({"single"}, "", "model.safetensors");
  Put("model.fp16.safetensors", {"half"});
  PutIndex(R"("sharded": "x.safetensors")");
  Put("x.safetensors", {"sharded"});
  configure(R"("model.safetensors.index.json")");
  ExpectLoads({"sharded"});
  configure(R"("model.safetensors")");
  ExpectLoads({"single"});
  configure("null");
  ExpectRefused({"holds both"});
  for (const char* bad : {R"("gone.safetensors")", R"("../x.safetensors")", R"("x.bin")", "3"}) {
    configure(bad);
    ExpectRefused({"config.json", "transformers_weights"});
  }
  configure(R"("model.safetensors")");
  options_.variant = "fp16";
  ExpectLoads({"half"});
}

TEST_F(Indexed, WindowsEncodings) {
  Put("x.safetensors", {"\xc3\xa9"});
  folder_.Write("i.json",
                "\xef\xbb\xbf{\r\n\"weight_map\": {\"\xc3\xa9\": \"x.safetensors\"}}\r\n");
  ExpectLoads({"\xc3\xa9"}, "", "i.json");
  for (const bool big_endian : {false, true}) {
    std::string text = big_endian ? "\xfe\xff" : "\xff\xfe";
    for (const char c : std::string("{\"weight_map\": {\"\xe9\": \"x.safetensors\"}}")) {
      text += big_endian ? std::string{'\0', c} : std::string{c, '\0'};
    }
    folder_.Write("i.json", text);
    ExpectLoads({"\xc3\xa9"}, "", "i.json");
  }
}

TEST_F(Indexed, PathsOutsideTheFolder) {
  for (const std::string path : {"/x.safetensors", "../x", "a/../../x", "s3://b/x", ""}) {
    PutIndex(R"("a": ")" + path + "\"");
    ExpectRefused({"'" + path + "'", "within the index's folder"});
  }
}

TEST_F(Indexed, EmptyWeightMap) {
  PutIndex("");
  ExpectRefused({"weight_map is empty"});
}

TEST_F(Indexed, ConflictingDuplicateKey) {
  PutIndex(R"("a": "x", "a": "y")");
  ExpectRefused({"'a' twice", "'x'", "'y'"});
}

TEST_F(Indexed, FileIsNoString) {
  PutIndex(R"("a": 1)");
  ExpectRefused({"'a' is not a string"});
}

TEST_F(Indexed, Truncated) {
  folder_.Write("i.json", R"({"weight_map": {"a": "x)");
  ExpectRefused({"not valid JSON at line 1, column 24: it ends too early"}, "i.json");
}

// `latin1` as UTF-16, with its byte order mark.
std::string InUtf16(std::string_view latin1) {
  std::string bytes = "\xff\xfe";
  for (const char c : latin1) bytes.append({c, 0});
  return bytes;
}

TEST_F(Indexed, MistakesInUtf16) {
  folder_.Write("i.json", InUtf16("// mine\n{\"weight_map\": {}}"));
  ExpectRefused({"line 1, column 1: a comment"}, "i.json");
  folder_.Write("i.json", InUtf16("{}") + "x");
  ExpectRefused({"not valid UTF-16"}, "i.json");
  folder_.Write("i.json", InUtf16(R"({"weight_map": {}})").substr(2));
  ExpectRefused({"no byte order mark"}, "i.json");
}

TEST_F(Folder, TheConfigMayBeUtf16) {
  Put("model.safetensors", {"single"});
  Put("\xc3\xa9.safetensors", {"other"});
  folder_.Write("config.json", InUtf16("{\"transformers_weights\": \"\xe9.safetensors\"}"));
  ExpectLoads({"other"});
  folder_.Write("config.json", InUtf16("{\"transformers_weights\": null,\n}"));
  ExpectRefused({"config.json", "line 2, column 1"});
  folder_.Write("config.json", InUtf16("{}") + "x");
  ExpectRefused({"config.json", "not valid UTF-16"});
  folder_.Write("config.json", "no JSON, and no key");
  ExpectLoads({"single"}, ".safetensors");
}

TEST_F(Indexed, MissingFiles) {
  PutIndex(R"("a": "x", "b": "y")");
  ExpectRefused({"2 missing files", "'x' and 'y'"});
}

TEST_F(Indexed, MissingTensor) {
  PutIndex(R"("a": "x.safetensors", "b": "x.safetensors")");
  Put("x.safetensors", {"a"});
  ExpectRefused({"'b' in x.safetensors"});
}

TEST_F(Indexed, SeveralIndexes) {
  for (const std::string stem : {"x", "y"}) {
    PutIndex(absl::StrFormat(R"("%s": "%s.safetensors")", stem, stem),
             stem + ".safetensors.index.json");
    Put(stem + ".safetensors", {stem});
  }
  ExpectRefused({"several indexes", "x.safetensors.index.json", "y.safetensors.index.json"});
  PutIndex(R"("y": "y.safetensors")");
  ExpectLoads({"y"}, "x.safetensors");
}

TEST_F(Variant, EverySpelling) {
  const std::vector<Names> spellings = {
      {"model.fp16.safetensors"},
      {"model.fp16-00001-of-00001.safetensors"},
      {"model-00001-of-00001.fp16.safetensors"},
      {"model.fp16-00001-of-00009.safetensors", "model.safetensors.index.fp16.json"},
      {"model-00001-of-00009.fp16.safetensors", "model.fp16.safetensors.index.json"}};
  for (size_t i = 0; i < spellings.size(); ++i) {
    SCOPED_TRACE(i);
    const std::string at = absl::StrCat(i, "/");
    const Names& names = spellings[i];
    Put(at + "model.safetensors", {"plain"});
    Put(at + names[0], {"half"});
    if (names.size() > 1) PutIndex(R"("half": ")" + names[0] + "\"", at + names[1]);
    options_.variant = "";
    ExpectLoads({"plain"}, "", at);
    options_.variant = "fp16";
    ExpectLoads({"half"}, "", at);
  }
}

TEST_F(Variant, AbsentOnesListThosePresent) {
  Put("model.fp16.safetensors", {"a"});
  Put("model.non_ema.safetensors", {"a"});
  ExpectRefused({"no plain weights", "'fp16' and 'non_ema'", "--variant"});
  options_.variant = "bf16";
  ExpectRefused({"no variant 'bf16'", "'fp16' and 'non_ema'"});
  ExpectRefused({"not of the variant"}, "model.fp16.safetensors");
}

TEST_F(HubCache, RepositoryStandsForItsCurrentSnapshot) {
  Put("blobs/0", {"new"});
  Put("snapshots/old/model.safetensors", {"old"});
  ExpectLoads({"old"});
  std::filesystem::create_directory(Path("snapshots/new"));
  std::filesystem::create_symlink("../../blobs/0", Path("snapshots/new/model.safetensors"));
  ExpectRefused({"refs/main", "'new' and 'old'"});
  folder_.Write("refs/main", "new\n");
  ExpectLoads({"new"});
  std::filesystem::remove(Path("blobs/0"));
  ExpectRefused({"snapshots/new/model.safetensors", "link"});
  folder_.Write("refs/main", "gone");
  ExpectRefused({"'gone'"});
}

}  // namespace
}  // namespace weightlift
