#include <algorithm>
#include <filesystem>
#include <random>
#include <thread>

#include "base/testing.h"
#include "loader/cache/hashes.h"
#include "loader/cache/ordered_pass.h"
#include "loader/storage/local/local_storage.h"

namespace weightlift {
namespace {

// A file of random bytes, and passes over it.
class OrderedPassTest : public testing::Test {
 protected:
  static constexpr uint64_t kBytes = 100'000;

  OrderedPassTest() {
    std::ranges::generate(bytes_, [&] { return static_cast<char>(random_()); });
    file_ = storage_->Open(folder_.Write("file", bytes_)).value();
    Hasher hasher;
    hasher.Add(std::as_bytes(std::span(bytes_)));
    hash_ = hasher.FinishAsHex().value();
  }

  OrderedPass NewPass() {
    return OrderedPass({*storage_, *file_, [this] { return FilePass(*file_, hash_); },
                        [this](FilePass& pass) {
                          ++finished_;
                          return pass.Finish();
                        }});
  }

  // In two spans.
  absl::Status Offer(OrderedPass& pass, Range range) {
    const auto all = std::as_writable_bytes(std::span(bytes_)).subspan(range.begin, range.size());
    return pass.Offer(range, std::array{all.first(all.size() / 2), all.subspan(all.size() / 2)},
                      {});
  }

  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): a test repeats.
  std::string bytes_ = std::string(kBytes, '\0');
  ScratchFolder folder_;
  std::unique_ptr<Storage> storage_ = NewLocalStorage();
  std::unique_ptr<File> file_;
  PublishedHash hash_;
  int finished_ = 0;
};

TEST_F(OrderedPassTest, TakesBlocksWithGapsAndOverlapsFromManyThreads) {
  for (int round = 1; round <= 20; ++round) {
    OrderedPass pass = NewPass();
    std::vector<Range> blocks;
    for (uint64_t at = 50 + random_() % 100; at < kBytes - 20'000; at += random_() % 100 - 50) {
      pass.Expect(blocks.emplace_back(at, at + 100 + random_() % 15'000));
      at = blocks.back().end;
    }
    std::ranges::shuffle(blocks, random_);
    {
      std::vector<std::jthread> threads;
      threads.reserve(blocks.size());
      for (const Range block : blocks) {
        threads.emplace_back([&, block] {
          WL_EXPECT_OK(Offer(pass, block));
          EXPECT_TRUE(pass.HasTaken(block.end, /*wait=*/true, {}).value());
        });
      }
    }
    WL_EXPECT_OK(pass.Complete({}));
    EXPECT_EQ(finished_, round);
  }
}

TEST_F(OrderedPassTest, ChecksTheBytesThatWereOfferedAndNotThoseOfTheFile) {
  OrderedPass pass = NewPass();
  bytes_[70'000] ^= 1;
  pass.Expect({10, 60'000});
  pass.Expect({60'000, kBytes});
  WL_ASSERT_OK(Offer(pass, {60'000, kBytes}));
  EXPECT_FALSE(pass.HasTaken(kBytes, /*wait=*/false, {}).value());
  const auto mismatch = IsError(absl::StatusCode::kDataLoss, hash_.hex);
  EXPECT_THAT(Offer(pass, {10, 60'000}), mismatch);
  EXPECT_THAT(pass.HasTaken(kBytes, /*wait=*/true, {}).status(), mismatch);
}

TEST_F(OrderedPassTest, AWaitForABlockThatNeverComesCanBeEnded) {
  for (const bool abandon : {true, false}) {
    OrderedPass pass = NewPass();
    pass.Expect({0, 10});
    pass.Expect({10, kBytes});
    WL_ASSERT_OK(Offer(pass, {10, kBytes}));
    const std::jthread waiter([&](const std::stop_token& stop) {
      EXPECT_EQ(pass.HasTaken(kBytes, /*wait=*/true, abandon ? std::stop_token() : stop).ok(),
                abandon);
    });
    if (abandon) pass.Abandon();
  }
  EXPECT_EQ(finished_, 0);
}

TEST(HasherTest, GivesTheStandardCheckValues) {
  for (const char* text : {"crc32:cbf43926", "crc32c:e3069283", "crc64nvme:ae8b14860a799888",
                           "sha1:f7c3bc1d808e04732adf679965ccc34ca7ae3441"}) {
    Hasher hasher(PublishedHash::Parse(text).algorithm);
    for (const std::string_view part : {"1234", "", "56789"})
      hasher.Add(std::as_bytes(std::span(part)));
    EXPECT_EQ(hasher.FinishAsHex()->Text(), text);
  }
}

TEST(PublishedHashTest, TakesNothingThatIsMalformed) {
  EXPECT_EQ(PublishedHash::FromBase64(HashAlgorithm::kCrc32, "y/Q5Jg==").Text(), "crc32:cbf43926");
  for (const char* base64 : {"", "y/Q5Jg==-2", "y/Q5"}) {
    EXPECT_TRUE(PublishedHash::FromBase64(HashAlgorithm::kCrc32, base64).empty()) << base64;
  }
  for (const char* text : {"crc32", "crc32:", "crc32:cbf4392", "crc32:CBF43926", "md4:cbf43926"}) {
    EXPECT_TRUE(PublishedHash::Parse(text).empty()) << text;
  }
}

TEST(HashOfLinkedBlobTest, TakesTheFirstLinkIntoBlobs) {
  const ScratchFolder folder;
  const std::filesystem::path root = folder.path();
  const std::string sha256(64, 'a');
  const std::string xet(64, 'b');
  const auto link = [&](const std::string& name, const std::string& target) {
    std::filesystem::create_directories((root / name).parent_path());
    std::filesystem::create_symlink(target, root / name);
    return HashOfLinkedBlob(root / name);
  };
  EXPECT_EQ(link("m/blobs/" + sha256, "../../blobs/bb/" + xet), PublishedHash{});
  EXPECT_EQ(link("m/snapshots/c/w", "../../blobs/" + sha256), PublishedHash{sha256});
  EXPECT_EQ(link("mine", "m/snapshots/c/w"), PublishedHash{sha256});
  EXPECT_EQ(link("m/snapshots/c/d/w", "../../../blobs/" + sha256.substr(24)).algorithm,
            HashAlgorithm::kGitBlob);
  EXPECT_EQ(link("other", "blobs/" + sha256), PublishedHash{});
  EXPECT_EQ(link("loop", "loop"), PublishedHash{});
}

}  // namespace
}  // namespace weightlift
