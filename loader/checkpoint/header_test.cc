#include <algorithm>
#include <filesystem>
#include <random>

#include "base/units.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/checkpoint/scan_fixture.h"

namespace weightlift {
namespace {

using namespace std::string_literals;  // NOLINT(google-build-using-namespace)

constexpr std::string_view kFile = "model.safetensors";

std::string Declare(std::string_view name, std::string_view dtype, std::string_view shape,
                    std::string_view offsets) {
  return absl::StrCat("\"", name, R"(":{"dtype":")", dtype, R"(","shape":[)", shape,
                      R"(],"data_offsets":[)", offsets, "]}");
}
std::string Good() { return Declare("w", "U8", "4", "0,4"); }
std::string FileOf(std::string_view fields) {
  return FrameSafetensors(absl::StrCat("{", fields, "}"), "data");
}

struct Case {
  std::string name;
  std::string content;
  std::string words;
};
std::string NameOf(const testing::TestParamInfo<Case>& info) { return info.param.name; }
void PrintTo(const Case& c, std::ostream* out) { *out << c.name; }

class BadFile : public ScanFixture, public testing::WithParamInterface<Case> {};

TEST_P(BadFile, IsRefused) {
  folder_.Write(kFile, GetParam().content);
  ExpectRefused({std::string(kFile), GetParam().words});
}

std::vector<Case> BadHeaders() {
  return {
      {"CutInLength", FileOf(Good()).substr(0, 5), "truncated"},
      {"CutInHeader", FileOf(Good()).substr(0, 20), "ends within its header"},
      {"CutInData", FileOf(Declare("w", "U8", "33", "0,33")), "lacks the last 29 "},
      {"TrailingBytes", FileOf(Good()) + "xyz", "3 bytes after"},
      {"OverLimit", "\x01\xe1\xf5\x05\0\0\0\0{}"s, "limit of 100 MB"},
      {"NotAnObject", FrameSafetensors("[]", ""), "not a JSON object"},
      {"Unclosed", FrameSafetensors("{" + Good(), "data"), "not valid JSON"},
      {"TwoDocuments", FrameSafetensors("{" + Good() + "}{}", "data"), "not valid JSON"},
      {"TrailingComma", FileOf(R"("w":{"shape":[4,]})"), "line 1, column 18: a comma before"},
      {"SingleQuotes", FileOf("\n\"w\":{\"dtype\":'U8'}"), "line 2, column 14: a single quote"},
      {"MistakeInAnUnknownField", FileOf(R"("w":{"x":[1 2]})"), "line 1, column 14: expected ','"},
      {"InvalidUtf8", FileOf(Declare("\xff", "U8", "4", "0,4")), "UTF-8"},
      {"UnknownDType", FileOf(Declare("w", "Q4_0", "4", "0,4")), "'w': its dtype 'Q4_0'"},
      {"NoShape", FileOf(R"("w":{"dtype":"U8","data_offsets":[0,4]})"), "no shape"},
      {"FieldTwice", FileOf(R"("w":{"dtype":"U8","dtype":"I8"})"), "dtype twice"},
      {"EntryIsANumber", FileOf(R"("w":3)"), "'w': it is not a JSON object"},
      {"Negative", FileOf(Declare("w", "U8", "-4", "0,4")), "shape holds '-4'"},
      {"Fraction", FileOf(Declare("w", "U8", "4.0", "0,4")), "'4.0'"},
      {"Over64Bits", FileOf(Declare("w", "U8", "4", "0,18446744073709551620")), "551620'"},
      {"ThreeOffsets", FileOf(Declare("w", "U8", "4", "0,4,4")), "two numbers"},
      {"Backwards", FileOf(Declare("w", "U8", "4", "4,0")), "end before"},
      {"Overflow", FileOf(Declare("w", "U8", "4611686018427387905,4", "0,4")), "overflows"},
      {"WrongSize", FileOf(Declare("w", "F32", "4", "0,4")), "needs 16 bytes"},
      {"PartOfAByte", FileOf(Declare("w", "F4", "9", "0,4")), "36 bits"},
      {"Hole", FileOf(Declare("w", "U8", "3", "1,4")), "hole of 1 byte"},
      {"Overlap", FileOf(Good() + "," + Declare("v", "U8", "2", "2,4")), "'w' and 'v' overlap"},
      {"DuplicateKeyLeavesHole",
       FileOf(Declare("w", "U8", "2", "0,2") + "," + Declare("w", "U8", "2", "2,4")), "duplicate"},
      {"MetadataNumber", FileOf(R"("__metadata__":{"step":1},)" + Good()), "'step'"},
      {"MetadataList", FileOf(R"("__metadata__":[],)" + Good()), "__metadata__"},
      {"BadShardingInfo", FileOf(R"("__metadata__":{"DCP_SHARDING_INFO":"{"},)" + Good()), "DCP"},
  };
}
INSTANTIATE_TEST_SUITE_P(Header, BadFile, testing::ValuesIn(BadHeaders()), NameOf);

std::vector<Case> OtherFormats() {
  const std::string rest(64, '\1');
  return {
      {"Empty", "", "empty"},
      {"Preallocated", std::string(9000, '\0'), "preallocated"},
      {"Pickle", "\x80\x02\x8a\x0a" + rest, "pickle"},
      {"Zip", "PK\x03\x04" + rest, "zip"},
      {"Gzip", "\x1f\x8b\x08\0\0\0\0\0"s + rest, "gunzip"},
      {"Zstd", "\x28\xb5\x2f\xfd" + rest, "zstd"},
      {"Tar", rest + std::string(193, '\0') + "ustar" + rest, "tar archive"},
      {"Hdf5", "\x89HDF\r\n\x1a\n" + rest, "HDF5"},
      {"Onnx", "\x08\x07\x12\x07pytorch" + rest, "ONNX"},
      {"Gguf", "GGUF\3\0\0\0"s + rest, "GGUF"},
      {"Npy", "\x93NUMPY\1\0"s + rest, "NumPy"},
      {"Html", "\xef\xbb\xbf\r\n<HTML><body>Log in", "HTML"},
      {"Xml", "<?xml version='1.0'?>\n<Error>AccessDenied</Error>", "AccessDenied"},
      {"PlainReply", "Entry not found", "Entry not found"},
      {"Lfs", "version https://git-lfs.github.com/spec/v1\r\noid sha256:0", "git lfs pull"},
      {"Xet", "# xet version 0\nfilesize = 9", "Xet"},
      {"Annex", "/annex/objects/SHA256E-s9--0", "git annex get"},
      {"LinkAsText", "../../blobs/0123abcd", "cp -L"},
      {"JsonReply", R"({"error": "Invalid token"})", "Invalid token"},
  };
}
INSTANTIATE_TEST_SUITE_P(Format, BadFile, testing::ValuesIn(OtherFormats()), NameOf);

class BadIndex : public BadFile {};

TEST_P(BadIndex, IsRefused) {
  folder_.Write("model.safetensors.index.json", GetParam().content);
  ExpectRefused({"index.json", GetParam().words});
}
INSTANTIATE_TEST_SUITE_P(Format, BadIndex, testing::ValuesIn(OtherFormats()), NameOf);

class OddFile : public BadFile {};

TEST_P(OddFile, Loads) {
  folder_.Write(kFile, GetParam().content);
  ExpectLoads({"w"}, GetParam().words);
}

std::vector<Case> OddFiles() {
  const std::string json = "{" + Good() + "}";
  return {
      {"Whitespace", FrameSafetensors(" \n" + json + "\r\n\t", "data")},
      {"LengthLikeAPickle", FrameSafetensors(json + std::string(0x280 - json.size(), ' '), "data")},
      {"NullMetadata", FileOf(R"("__metadata__":null,)" + Good())},
      {"EscapedName", FileOf(Declare("\\u0077", "U8", "4", "0,4"))},
      {"UnknownField", FileOf(R"("w":{"x":[1e99],"dtype":"U8","shape":[4],"data_offsets":[0,4]})")},
      {"FieldsAsAList", FileOf(R"("w":["U8",[4],[0,4]])")},
      {"RepeatedKey", FileOf(Good() + "," + Good())},
      {"RedeclaredKey", FileOf(Declare("w", "I8", "9", "0,9") + "," + Good()), "duplicate keys"},
  };
}
INSTANTIATE_TEST_SUITE_P(Header, OddFile, testing::ValuesIn(OddFiles()), NameOf);

using HeaderTest = ScanFixture;

TEST_F(HeaderTest, NoTensorsIsAWarning) {
  Put(kFile, {});
  ExpectLoads({}, "no tensors");
}

TEST_F(HeaderTest, MetadataIsKeptOnlyWhenAskedFor) {
  using testing::ElementsAre;
  using testing::Pair;
  folder_.Write("model-00001-of-00002.safetensors",
                FileOf(R"("__metadata__":{"step":"1","note":"\u00e9\n","step":"2"},)" + Good()));
  Put("model-00002-of-00002.safetensors", {"v"});
  WL_ASSERT_OK_AND_ASSIGN(const Scan plain, ScanAt());
  EXPECT_THAT(plain.metadata, testing::IsEmpty());
  options_.keep_metadata = true;
  WL_ASSERT_OK_AND_ASSIGN(const Scan scan, ScanAt());
  EXPECT_THAT(scan.metadata, ElementsAre(ElementsAre(Pair("note", "\xc3\xa9\n"), Pair("step", "2")),
                                         testing::IsEmpty()));
  EXPECT_EQ(EncodeManifest(scan.manifest), EncodeManifest(plain.manifest));
}

TEST_F(HeaderTest, TrailingBytesCanBeAllowed) {
  folder_.Write(kFile, FileOf(Good()) + "xyz");
  options_.allow_trailing_bytes = true;
  ExpectLoads({"w"});
}

TEST_F(HeaderTest, SparseTensorOver4GiB) {
  constexpr uint64_t kBytes = 5 * kGiB;
  const std::string header = FrameSafetensors(
      absl::StrCat("{", Declare("big", "U8", absl::StrCat(kBytes), absl::StrCat("0,", kBytes)), ",",
                   Declare("w", "U8", "4", absl::StrCat(kBytes, ",", kBytes + 4)), "}"),
      "");
  std::filesystem::resize_file(folder_.Write(kFile, header), header.size() + kBytes + 4);
  WL_ASSERT_OK_AND_ASSIGN(const Scan scan, ScanAt());
  WL_ASSERT_OK_AND_ASSIGN(const Manifest copy, DecodeManifest(EncodeManifest(scan.manifest)));
  EXPECT_EQ(copy.tensors()[0].bytes(), kBytes);
  EXPECT_EQ(copy.tensors()[1].pieces[0].offset, header.size() + kBytes);
}

TEST_F(HeaderTest, HundredThousandTensors) {
  Names names;
  for (int i = 0; i < Rounds(100'000); ++i) names.push_back(absl::StrCat("experts.", i, ".weight"));
  Put(kFile, names);
  WL_ASSERT_OK_AND_ASSIGN(const Scan scan, ScanAt());
  EXPECT_EQ(scan.manifest.bytes(), 4 * names.size());
  EXPECT_EQ(scan.manifest.tensors().back().name, names.back());
}

TEST_F(HeaderTest, ACompressedManifestIsTheSameAndMustBeWhole) {
  Names names;
  for (int i = 0; i < 1000; ++i) names.push_back(absl::StrCat("model.experts.", i, ".weight"));
  Put(kFile, names);
  WL_ASSERT_OK_AND_ASSIGN(const Scan scan, ScanAt());
  const std::string plain = EncodeManifest(scan.manifest);
  const std::string packed = CompressManifest(plain);
  EXPECT_LT(packed.size(), plain.size() / 4);
  WL_ASSERT_OK_AND_ASSIGN(const Manifest copy, DecodeManifest(packed));
  EXPECT_EQ(EncodeManifest(copy), plain);
  for (const size_t bytes : {size_t{4}, size_t{16}, packed.size() - 1}) {
    EXPECT_FALSE(DecodeManifest(packed.substr(0, bytes)).ok());
  }
  // It would shrink by more than a receiver accepts.
  const std::string monotonous(1 << 20, 'a');
  EXPECT_EQ(CompressManifest(monotonous), monotonous);
}

std::vector<TestTensor> RandomTensors(std::mt19937& random) {
  std::vector<TestTensor> tensors(1 + random() % 6);
  for (size_t i = 0; i < tensors.size(); ++i) {
    TestTensor& tensor = tensors[i];
    tensor.name = absl::StrCat("t", i);
    tensor.dtype = static_cast<DType>(random() % 22);
    for (size_t d = random() % 4; d > 0; --d) tensor.shape.push_back(random() % 5);
    if (DTypeBits(tensor.dtype) < 8) tensor.shape.push_back(4);
    tensor.bytes.resize(ElementCount(tensor.shape) * DTypeBits(tensor.dtype) / 8);
    for (char& byte : tensor.bytes) byte = static_cast<char>(random());
  }
  return tensors;
}

TEST_F(HeaderTest, RandomFilesRoundTripThroughScanAndWire) {
  for (int seed = 0; seed < Rounds(200); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::vector<TestTensor> tensors = RandomTensors(random);
    const std::string content = EncodeSafetensors(tensors);
    std::filesystem::remove(Path(kFile));
    folder_.Write(kFile, content);
    WL_ASSERT_OK_AND_ASSIGN(const Scan scan, ScanAt());
    WL_ASSERT_OK_AND_ASSIGN(const Manifest copy, DecodeManifest(EncodeManifest(scan.manifest)));
    ASSERT_EQ(copy.tensors().size(), tensors.size());
    for (const TestTensor& wanted : tensors) {
      const auto got = std::ranges::find(copy.tensors(), wanted.name, &StoredTensor::name);
      ASSERT_NE(got, copy.tensors().end());
      EXPECT_EQ(got->dtype, wanted.dtype);
      EXPECT_EQ(got->shape, wanted.shape);
      ASSERT_EQ(got->pieces.size(), wanted.bytes.empty() ? 0 : 1);
      if (wanted.bytes.empty()) continue;
      EXPECT_EQ(content.substr(got->pieces[0].offset, got->bytes()), wanted.bytes);
    }
  }
}

TEST_F(HeaderTest, MutatedFilesAreRefusedOrAccountForEveryByte) {
  constexpr std::string_view kSyntax = "0123456789{}[]\",:-.e\\ ";
  int accepted = 0;
  int refused = 0;
  for (int seed = 0; seed < Rounds(4000); ++seed) {
    std::mt19937 random(seed);
    std::string content = EncodeSafetensors(
        RandomTensors(random),
        seed % 2 == 0 ? "" : R"({"DCP_SHARDING_INFO":"{\"t9\":{\"saved_offsets\":[0,0]}}"})");
    for (size_t n = 1 + random() % 3; n > 0; --n) {
      const size_t at = random() % content.size();
      switch (random() % 8) {
        case 0:
          content.erase(at, 1);
          break;
        case 1:
          content[at] = static_cast<char>(random());
          break;
        default:
          content[at] = kSyntax[random() % kSyntax.size()];
      }
    }
    std::filesystem::remove(Path(kFile));
    folder_.Write(kFile, content);
    const absl::StatusOr<Scan> scan = ScanAt(kFile);
    if (scan.ok()) {
      ++accepted;
      ASSERT_EQ(scan->manifest.files()[0].header_bytes + scan->manifest.bytes(), content.size())
          << seed;
    } else {
      ++refused;
      ASSERT_THAT(scan, IsError(absl::StatusCode::kInvalidArgument, folder_.path())) << seed;
    }
  }
  EXPECT_GT(accepted, Rounds(4000) / 40);
  EXPECT_GT(refused, Rounds(4000) / 4);
}

}  // namespace
}  // namespace weightlift
