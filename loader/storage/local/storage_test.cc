// What local storage does beyond conformance.cc.
#include "loader/storage/storage.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>
#include <random>
#include <set>

#include "base/descriptor.h"
#include "base/testing.h"
#include "base/units.h"
#include "loader/storage/local/local_queues.h"
#include "loader/storage/local/local_storage.h"

namespace weightlift {
namespace {

using ::absl::StatusCode;
using ::testing::ElementsAre;

constexpr uint64_t kFileBytes = 64 * kPageBytes + 137;

enum class Queue : uint8_t { kDefault, kThreads };

class StorageTest : public testing::TestWithParam<Queue> {
 protected:
  void SetUp() override {
    std::mt19937 random(1);
    for (char& c : contents_) c = static_cast<char>(random());
    path_ = folder_.Write("data", contents_);
    WL_ASSERT_OK_AND_ASSIGN(file_, storage_->Open(path_));
  }

  std::unique_ptr<ReadQueue> NewQueue(int depth) {
    return GetParam() == Queue::kThreads ? NewThreadQueue(depth, fallbacks_)
                                         : storage_->NewQueue(depth, fallbacks_);
  }

  // Returns the route to the file once it is out of the page cache.
  Route Evict() {
    const Descriptor fd(open(path_.c_str(), O_RDONLY));
    CHECK_EQ(fsync(fd.get()), 0);
    CHECK_EQ(posix_fadvise(fd.get(), 0, 0, POSIX_FADV_DONTNEED), 0);
    return file_->RouteFor(0, kFileBytes, fallbacks_);
  }

  std::span<std::byte> Memory(uint64_t at, uint64_t bytes) {
    return std::span(memory_).subspan(at, bytes);
  }
  std::string_view Text(uint64_t at, uint64_t bytes) {
    return {reinterpret_cast<const char*>(&memory_[at]), bytes};
  }

  alignas(kPageBytes) std::array<std::byte, 65 * kPageBytes> memory_{};
  ScratchFolder folder_;
  std::unique_ptr<Storage> storage_ = NewLocalStorage();
  Fallbacks fallbacks_;
  std::string contents_ = std::string(kFileBytes, 0);
  std::string path_;
  std::unique_ptr<File> file_;
};

TEST_P(StorageTest, NamesWhatCannotBeOpened) {
  const std::string& root = folder_.path();
  std::filesystem::create_symlink("gone", root + "/link");
  ASSERT_EQ(mkfifo((root + "/pipe").c_str(), 0600), 0);
  EXPECT_THAT(storage_->Stat(root + "/link"), IsError(StatusCode::kNotFound, "link to gone"));
  EXPECT_THAT(storage_->Open(root + "/pipe"), IsError(StatusCode::kInvalidArgument, "/pipe"));
  EXPECT_THAT(storage_->Open(root), IsError(StatusCode::kInvalidArgument, "regular file"));
  EXPECT_THAT(storage_->Open(path_ + '\0'), IsError(StatusCode::kInvalidArgument, "not a path"));
}

TEST_P(StorageTest, RoutesByWhatIsCached) {
  EXPECT_EQ(file_->RouteFor(0, kFileBytes, fallbacks_), Route::kCached);
  if (!fallbacks_.notes().empty()) GTEST_SKIP() << fallbacks_.notes().front();
  EXPECT_NE(Evict(), Route::kCached);
  WL_ASSERT_OK(file_->ReadInto(0, Memory(0, 16 * kPageBytes)));
  EXPECT_EQ(file_->RouteFor(0, 16 * kPageBytes, fallbacks_), Route::kCached);
  EXPECT_NE(file_->RouteFor(32 * kPageBytes, 16 * kPageBytes, fallbacks_), Route::kCached);
}

TEST_P(StorageTest, QueueDeliversEveryReadUpToTheLastPage) {
  const Route route = Evict();
  const std::unique_ptr<ReadQueue> queue = NewQueue(5);
  for (int tag = 0; tag < 5; ++tag) {
    const uint64_t at = kPageBytes * 13 * tag;
    const uint64_t bytes =
        route == Route::kDirect ? 13 * kPageBytes : std::min(13 * kPageBytes, kFileBytes - at);
    const std::array into = {Memory(at, kPageBytes), Memory(at + kPageBytes, bytes - kPageBytes)};
    WL_ASSERT_OK(queue->Submit(tag, *file_, route, at, into));
  }
  std::set<int> tags;
  for (int i = 0; i < 5; ++i) tags.insert(queue->Wait().value());
  EXPECT_THAT(tags, ElementsAre(0, 1, 2, 3, 4));
  EXPECT_TRUE(Text(0, kFileBytes) == contents_);
}

TEST_P(StorageTest, DirectReadRefusedLateIsDoneThroughTheCache) {
  if (Evict() != Route::kDirect) GTEST_SKIP() << "no direct I/O here";
  const std::unique_ptr<ReadQueue> queue = NewQueue(1);
  const std::array misaligned = {Memory(1, 1000)};
  WL_ASSERT_OK(queue->Submit(0, *file_, Route::kDirect, 3, misaligned));
  WL_ASSERT_OK(queue->Wait());
  EXPECT_EQ(Text(1, 1000), contents_.substr(3, 1000));
  if (fallbacks_.notes().empty()) GTEST_SKIP() << "this file system takes any alignment";
  EXPECT_THAT(fallbacks_.notes(), testing::Contains(testing::HasSubstr("direct I/O refused")));
  EXPECT_EQ(Evict(), Route::kBuffered);
}

TEST_P(StorageTest, TruncationIsAnErrorOnEveryRoute) {
  const Route cold = Evict();
  std::filesystem::resize_file(path_, kPageBytes + 5);
  const std::array into = {Memory(0, 4 * kPageBytes)};
  EXPECT_THAT(file_->Read(0, into), IsError(StatusCode::kDataLoss, "truncated"));
  for (const Route route : {cold, Route::kBuffered}) {
    const std::unique_ptr<ReadQueue> queue = NewQueue(1);
    WL_ASSERT_OK(queue->Submit(0, *file_, route, 0, into));
    EXPECT_THAT(queue->Wait(), IsError(StatusCode::kDataLoss, path_));
  }
}

TEST_P(StorageTest, NoticesARewrite) {
  WL_EXPECT_OK(file_->CheckUnchanged());
  EXPECT_EQ(storage_->Open(path_).value()->identity(), file_->identity());
  const auto before = std::filesystem::last_write_time(path_);
  folder_.Write("data", contents_);
  std::filesystem::last_write_time(path_, before + std::chrono::milliseconds(10));
  EXPECT_THAT(file_->CheckUnchanged(), IsError(StatusCode::kDataLoss, "changed"));
  EXPECT_NE(storage_->Open(path_).value()->identity(), file_->identity());
}

TEST_P(StorageTest, NoticesARewriteThatKeepsTheTimeOfModification) {
  const auto before = std::filesystem::last_write_time(path_);
  do {  // Until the file system's clock has ticked.
    folder_.Write("data", std::string(kFileBytes, 'x'));
    std::filesystem::last_write_time(path_, before);
  } while (storage_->Open(path_).value()->identity() == file_->identity());
  EXPECT_THAT(file_->CheckUnchanged(), IsError(StatusCode::kDataLoss, "changed"));
}

TEST_P(StorageTest, AFileRenamedOverItIsNoChange) {
  std::filesystem::rename(folder_.Write("next", "other"), path_);
  WL_EXPECT_OK(file_->CheckUnchanged());
}

INSTANTIATE_TEST_SUITE_P(Local, StorageTest, testing::Values(Queue::kDefault, Queue::kThreads));

}  // namespace
}  // namespace weightlift
