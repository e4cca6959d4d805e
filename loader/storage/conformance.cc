// What every Storage must do. tests/support/conformance.py puts the files at some address, and runs
// this with that address in CONFORMANCE_FOLDER.
#include <array>
#include <cstring>
#include <random>
#include <set>
#include <vector>

#include "base/machine.h"
#include "base/parallel.h"
#include "base/testing.h"
#include "base/units.h"
#include "loader/storage/registry.h"

namespace weightlift {
namespace {

using ::absl::StatusCode;
using ::testing::ElementsAre;
using Bytes = std::vector<std::byte>;

constexpr uint64_t kFileBytes = 5 * kMiB + 137;
constexpr std::byte kUntouched{0xEE};

// A range of the file "data": no two of its 8-byte words are equal.
Bytes Expected(uint64_t offset, uint64_t bytes) {
  static const std::vector<uint64_t> words = [] {
    std::vector<uint64_t> all(CeilDiv(kFileBytes, 8));
    for (uint64_t i = 0; i < all.size(); ++i) all[i] = (i + 1) * 0x9E3779B97F4A7C15;
    return all;
  }();
  const auto part = std::as_bytes(std::span(words)).subspan(offset, bytes);
  return {part.begin(), part.end()};
}

class StorageConformance : public testing::Test {
 protected:
  void SetUp() override {
    const std::string given = EnvironmentVariable("CONFORMANCE_FOLDER");
    ASSERT_NE(given, "");
    WL_ASSERT_OK_AND_ASSIGN(folder_, storage_->ResolveVersion(given));
    WL_ASSERT_OK_AND_ASSIGN(file_, storage_->Open(folder_ + "/data"));
  }

  std::unique_ptr<Storage> storage_ = NewAnyStorage();
  Fallbacks fallbacks_;
  std::string folder_;
  std::unique_ptr<File> file_;
};

TEST_F(StorageConformance, ResolvesOnce) {
  EXPECT_EQ(storage_->ResolveVersion(folder_).value(), folder_);
}

TEST_F(StorageConformance, ListsAndStats) {
  for (const std::string& folder : {folder_, folder_ + "/"}) {
    WL_ASSERT_OK_AND_ASSIGN(const auto names, storage_->List(folder));
    EXPECT_THAT(names, testing::IsSupersetOf({"data", "data.d", "empty", "names"}));
    EXPECT_TRUE(std::ranges::is_sorted(names));
    EXPECT_THAT(names, testing::Each(testing::Not(testing::HasSubstr("/"))));
  }
  EXPECT_THAT(storage_->List(folder_ + "/data.d").value(), ElementsAre("inner"));
  EXPECT_EQ(storage_->Stat(folder_).value(), EntryKind::kFolder);
  EXPECT_EQ(storage_->Stat(folder_ + "/data.d").value(), EntryKind::kFolder);
  EXPECT_EQ(storage_->Stat(folder_ + "/data").value(), EntryKind::kFile);
  EXPECT_EQ(storage_->Stat(folder_ + "/empty").value(), EntryKind::kFile);
}

TEST_F(StorageConformance, NamesWhatCannotBeOpened) {
  // The start of other names, which is all that an object store has for a folder.
  const std::string none = folder_ + "/dat";
  EXPECT_THAT(storage_->Open(none), IsError(StatusCode::kNotFound, "dat"));
  EXPECT_THAT(storage_->Stat(none), IsError(StatusCode::kNotFound, "dat"));
  EXPECT_THAT(storage_->List(none), IsError(StatusCode::kNotFound, "dat"));
  EXPECT_THAT(storage_->Open(folder_ + "/data.d"), IsError(StatusCode::kInvalidArgument, "data.d"));
  EXPECT_FALSE(storage_->Open(folder_ + "/data" + '\0').ok());
}

TEST_F(StorageConformance, OpensEveryNameThatItLists) {
  WL_ASSERT_OK_AND_ASSIGN(const auto names, storage_->List(folder_ + "/names"));
  ASSERT_THAT(names, ElementsAre("100%", "a b", "a#b?c", "a&b=c", "a+b", "größe"));
  for (const std::string& name : names) {  // Each holds its own name.
    WL_ASSERT_OK_AND_ASSIGN(const auto file, storage_->Open(folder_ + "/names/" + name));
    std::string text(file->size(), 0);
    WL_ASSERT_OK(file->ReadInto(0, std::as_writable_bytes(std::span(text))));
    EXPECT_EQ(text, name);
  }
}

TEST_F(StorageConformance, DescribesAFile) {
  EXPECT_EQ(file_->size(), kFileBytes);
  EXPECT_EQ(file_->path(), folder_ + "/data");
  WL_EXPECT_OK(file_->CheckUnchanged());
  WL_ASSERT_OK_AND_ASSIGN(const auto again, NewAnyStorage()->Open(file_->path()));
  EXPECT_EQ(again->identity(), file_->identity());
  EXPECT_EQ(again->stamp(), file_->stamp());
  WL_ASSERT_OK_AND_ASSIGN(const auto empty, storage_->Open(folder_ + "/empty"));
  EXPECT_EQ(empty->size(), 0);
  EXPECT_NE(empty->identity(), file_->identity());
}

TEST_F(StorageConformance, ScattersOneRead) {
  const auto check = [&](uint64_t offset, const std::vector<uint64_t>& sizes) {
    std::vector<Bytes> parts;
    std::vector<std::span<std::byte>> into;
    into.reserve(sizes.size());
    for (const uint64_t size : sizes)
      into.emplace_back(parts.emplace_back(size + 1, kUntouched).data(), size);
    WL_ASSERT_OK(file_->Read(offset, into));
    uint64_t at = offset;
    for (Bytes& part : parts) {
      ASSERT_EQ(part.back(), kUntouched);
      part.pop_back();
      ASSERT_TRUE(part == Expected(at, part.size())) << "at " << at;
      at += part.size();
    }
  };
  check(0, {8});  // A header's length, and then the header.
  check(8, {100, 0, 20'000});
  check(0, {3, kFileBytes - 3});
  check(kFileBytes - 1, {1});
  check(7, std::vector<uint64_t>(kMaxScatter, 3001));
}

TEST_F(StorageConformance, ReadingPastTheEndIsAnError) {
  Bytes memory(100);
  const std::array into = {std::span(memory)};
  EXPECT_THAT(file_->Read(kFileBytes - 99, into), IsError(StatusCode::kDataLoss, "data"));
  const std::unique_ptr<ReadQueue> queue = storage_->NewQueue(1, fallbacks_);
  WL_ASSERT_OK(queue->Submit(0, *file_, Route::kBuffered, kFileBytes - 99, into));
  EXPECT_THAT(queue->Wait(), IsError(StatusCode::kDataLoss, "data"));
}

TEST_F(StorageConformance, QueuesOnManyThreadsDeliverEveryRead) {
  constexpr int kDepth = 5;
  WL_EXPECT_OK(ParallelFor(4, 4, [&](size_t seed) -> absl::Status {
    std::mt19937 random(seed);
    std::array<Bytes, kDepth> memory;
    std::array<uint64_t, kDepth> offsets{};
    const std::unique_ptr<ReadQueue> queue = storage_->NewQueue(kDepth, fallbacks_);
    const auto submit = [&](int tag) {
      memory[tag].assign(1 + random() % (kMiB * 3 >> random() % 12), kUntouched);
      offsets[tag] = random() % (kFileBytes - memory[tag].size() + 1);
      return queue->Submit(tag, *file_, Route::kBuffered, offsets[tag],
                           std::array{std::span(memory[tag])});
    };
    for (int tag = 0; tag < kDepth; ++tag) WL_RETURN_IF_ERROR(submit(tag));
    std::multiset<int> last;
    for (int i = 0; i < 2 * kDepth; ++i) {
      WL_ASSIGN_OR_RETURN(const int tag, queue->Wait());
      EXPECT_TRUE(memory[tag] == Expected(offsets[tag], memory[tag].size()));
      if (i < kDepth) WL_RETURN_IF_ERROR(submit(tag));
      if (i >= kDepth) last.insert(tag);
    }
    EXPECT_THAT(last, ElementsAre(0, 1, 2, 3, 4));
    return absl::OkStatus();
  }));
}

TEST_F(StorageConformance, ADestroyedQueueWritesNoMore) {
  Bytes memory(kFileBytes);
  std::unique_ptr<ReadQueue> queue = storage_->NewQueue(2, fallbacks_);
  const std::span<std::byte> all(memory);
  WL_ASSERT_OK(queue->Submit(0, *file_, Route::kBuffered, 0, std::array{all.first(8)}));
  WL_ASSERT_OK(queue->Submit(1, *file_, Route::kBuffered, 8, std::array{all.subspan(8)}));
  WL_ASSERT_OK(queue->Wait());
  queue.reset();
  std::ranges::fill(memory, kUntouched);
  Bytes other(kFileBytes);
  WL_ASSERT_OK(file_->ReadInto(0, other));  // As long as the abandoned read would have taken.
  EXPECT_TRUE(memory == Bytes(kFileBytes, kUntouched));
}

TEST_F(StorageConformance, AnAbortedQueueFailsOrDelivers) {
  Bytes memory(kMiB);
  const std::unique_ptr<ReadQueue> queue = storage_->NewQueue(1, fallbacks_);
  WL_ASSERT_OK(queue->Submit(0, *file_, Route::kBuffered, 1, std::array{std::span(memory)}));
  queue->Abort();
  if (file_->remote()) {
    EXPECT_THAT(queue->Wait(), IsError(StatusCode::kCancelled, ""));
  } else if (queue->Wait().ok()) {
    EXPECT_TRUE(memory == Expected(1, kMiB));
  }
}

TEST_F(StorageConformance, AFileOutlivesItsStorage) {
  storage_.reset();
  Bytes memory(1000);
  WL_ASSERT_OK(file_->ReadInto(kMiB, memory));
  EXPECT_EQ(memory, Expected(kMiB, 1000));
}

}  // namespace
}  // namespace weightlift
