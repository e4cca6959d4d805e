#include "loader/checkpoint/verify.h"

#include <array>
#include <filesystem>

#include "base/units.h"
#include "loader/checkpoint/content_hash.h"
#include "loader/checkpoint/scan_fixture.h"

namespace weightlift {
namespace {

constexpr auto kDiffers = absl::StatusCode::kFailedPrecondition;

class Verify : public ScanFixture {
 protected:
  Verify() {
    for (uint64_t i = 0; i < 40; ++i) {
      const uint64_t bytes = i % 2 == 0 ? 9001 : 3;
      tensors_.push_back({absl::StrCat("t", i), DType::kU8, {bytes}, std::string(bytes, 'x')});
    }
    WriteSafetensors(folder_, "scanned/model.safetensors", tensors_);
  }

  // Scans the original, and opens its first file at `at`.
  absl::StatusOr<std::vector<std::unique_ptr<File>>> Open(std::string_view at) {
    WL_ASSIGN_OR_RETURN(const Scan scan, ScanAt("scanned"));
    return OpenVerified(*storage_, Path(at), scan.manifest, std::array{0U});
  }

  // The content hash of a new file with these contents.
  uint64_t HashOf(std::string_view contents) {
    const auto file = storage_->Open(folder_.Write(absl::StrCat(++files_), contents));
    return HashContents(std::array<const File*, 1>{file->get()}, {}, nullptr)->at(0);
  }

  absl::Status OpenCopy(const std::vector<TestTensor>& tensors) {
    WriteSafetensors(folder_, "copy/model.safetensors", tensors);
    return Open("copy").status();
  }

  std::vector<TestTensor> tensors_;
  int files_ = 0;
};

TEST_F(Verify, ACopyDoesNotHaveTheScannedIdentity) {
  const StoredFile stored = ScanAt("scanned")->manifest.files()[0];
  EXPECT_TRUE(HasScannedIdentity(*Open("scanned")->front(), stored));
  WL_ASSERT_OK(OpenCopy(tensors_));
  EXPECT_FALSE(HasScannedIdentity(*Open("copy")->front(), stored));
}

TEST_F(Verify, TheFingerprintIsOfThePathAndTheVersion) {
  const std::string first = ScanAt("scanned")->fingerprint;
  EXPECT_NE(first, "");
  EXPECT_EQ(ScanAt("scanned/model.safetensors")->fingerprint, first);
  WL_ASSERT_OK(OpenCopy(tensors_));
  EXPECT_NE(ScanAt("copy")->fingerprint, first);
  const std::string path = Path("scanned/model.safetensors");
  std::filesystem::last_write_time(path,
                                   std::filesystem::last_write_time(path) + std::chrono::hours(1));
  EXPECT_NE(ScanAt("scanned")->fingerprint, first);
}

TEST_F(Verify, OtherWaysToNameTheCheckpoint) {
  WriteSafetensors(folder_, "renamed", tensors_);
  WriteSafetensors(folder_, "hub/snapshots/r/model.safetensors", tensors_);
  folder_.Write("hub/refs/main", "r");
  PutIndex("", "scanned/any.json");
  for (const char* at : {"renamed", "hub", "scanned/any.json"}) WL_EXPECT_OK(Open(at));
}

TEST_F(Verify, OpensOnlyWhatIsWanted) {
  Put("two/part1.safetensors", {"a"});
  Put("two/part2.safetensors", {"b"});
  Put("half/part2.safetensors", {"b"});
  options_.files = 2;
  WL_ASSERT_OK_AND_ASSIGN(const Scan scan, ScanAt("two"));
  const auto open = [&](std::string_view at, uint32_t file) {
    return OpenVerified(*storage_, Path(at), scan.manifest, std::array{file});
  };
  WL_ASSERT_OK_AND_ASSIGN(const auto files, open("half", 1));
  ASSERT_EQ(files.size(), 2);
  EXPECT_EQ(files[0], nullptr);
  EXPECT_EQ(files[1]->path(), Path("half/part2.safetensors"));
  EXPECT_THAT(open("half", 0), IsError(absl::StatusCode::kNotFound, "half/part1.safetensors"));
  EXPECT_THAT(open("half/part2.safetensors", 1), IsError(kDiffers, "is one file"));
  for (const char* at : {"half", "nowhere"}) {
    WL_ASSERT_OK_AND_ASSIGN(const auto some, OpenVerified(*storage_, Path(at), scan.manifest,
                                                          std::array{0U, 1U}, {.may_lack = true}));
    EXPECT_EQ(some[0], nullptr);
    EXPECT_EQ(some[1] != nullptr, at == std::string_view("half"));
  }
}

TEST_F(Verify, AnotherSize) {
  tensors_.pop_back();
  EXPECT_THAT(OpenCopy(tensors_), IsError(kDiffers, "its size is"));
}

TEST_F(Verify, AnotherHeader) {
  tensors_[7].dtype = DType::kI8;
  EXPECT_THAT(OpenCopy(tensors_), IsError(kDiffers, "another header"));
}

TEST_F(Verify, TheScannedFileCutShortIsDataLoss) {
  WL_ASSERT_OK_AND_ASSIGN(const Scan scan, ScanAt("scanned"));
  const auto open = [&](const VerifyOptions& options) {
    return OpenVerified(*storage_, Path("scanned"), scan.manifest, std::array{0U}, options);
  };
  const std::string path = Path("scanned/model.safetensors");
  std::filesystem::resize_file(path, 100);
  EXPECT_THAT(open({}), IsError(absl::StatusCode::kDataLoss, "truncated"));
  std::filesystem::rename(folder_.Write("next", "short"), path);
  EXPECT_THAT(open({.scanned_here = true}), IsError(absl::StatusCode::kDataLoss, "truncated"));
}

TEST_F(Verify, EveryByteCountsTowardsTheHash) {
  const std::string contents = RandomBytes(2 * kMiB + 3, 1);
  const uint64_t original = HashOf(contents);
  EXPECT_EQ(HashOf(contents), original);
  for (const uint64_t at : {uint64_t{0}, kMiB - 1, kMiB, 2 * kMiB + 2}) {
    std::string other = contents;
    ++other[at];
    EXPECT_NE(HashOf(other), original) << at;
  }
}

TEST_F(Verify, AFileIsReadForItsHashOnlyOnceAndCanBeCancelled) {
  WL_ASSERT_OK_AND_ASSIGN(const auto opened, Open("scanned"));
  const std::array<const File*, 1> files = {opened.front().get()};
  const std::stop_source stopped;
  stopped.request_stop();
  EXPECT_THAT(HashContents(files, stopped.get_token(), nullptr),
              IsError(absl::StatusCode::kCancelled, ""));
  int reads = 0;
  WL_ASSERT_OK_AND_ASSIGN(const auto first, HashContents(files, {}, [&] { ++reads; }));
  EXPECT_EQ(*HashContents(files, {}, [&] { ++reads; }), first);
  EXPECT_EQ(reads, 1);
}

TEST_F(Verify, AHeaderOfSeveralBlocks) {
  for (int i = 0; i < 700; ++i) {
    tensors_.push_back({.name = absl::StrCat(i, std::string(3 * kKiB, 'n')), .shape = {0}});
  }
  WriteSafetensors(folder_, "scanned/model.safetensors", tensors_);
  WL_EXPECT_OK(OpenCopy(tensors_));
  tensors_.back().name.back() = 'm';
  EXPECT_THAT(OpenCopy(tensors_), IsError(kDiffers, "another header"));
}

}  // namespace
}  // namespace weightlift
