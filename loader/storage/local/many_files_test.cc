// Local storage with more files than the process may have descriptors.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/descriptor.h"
#include "base/parallel.h"
#include "base/testing.h"
#include "base/units.h"
#include "loader/storage/local/local_queues.h"
#include "loader/storage/local/local_storage.h"

namespace weightlift {
namespace {

namespace fs = std::filesystem;

constexpr int kLimit = 128;
constexpr int kFiles = 200;
// The first file stays open. This one does not, and is not among the last that were opened.
constexpr int kClosed = kFiles / 2;

class ManyFilesTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &before_), 0);
    const rlimit few = {.rlim_cur = kLimit, .rlim_max = before_.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &few), 0);
    for (int i = 0; i < kFiles; ++i) folder_.Write(absl::StrCat("v1/", i), ContentsOf(i));
    fs::create_directory_symlink("v1", folder_.path() + "/current");
    OpenAll();
  }

  void TearDown() override { setrlimit(RLIMIT_NOFILE, &before_); }

  void OpenAll() {
    files_.clear();
    for (int i = 0; i < kFiles; ++i) {
      WL_ASSERT_OK_AND_ASSIGN(files_.emplace_back(), storage_->Open(PathOf(i)));
    }
  }

  static std::string ContentsOf(int i) { return RandomBytes(kPageBytes, i); }
  std::string PathOf(int i) const { return absl::StrCat(folder_.path(), "/current/", i); }

  absl::Status CheckContents(int i) const {
    std::string bytes(kPageBytes, 0);
    WL_RETURN_IF_ERROR(files_[i]->ReadInto(0, std::as_writable_bytes(std::span(bytes))));
    EXPECT_TRUE(bytes == ContentsOf(i)) << i;
    return files_[i]->CheckUnchanged();
  }

  void ExpectEveryUseToFail(int i, std::string_view cause) {
    const auto fails = IsError(absl::StatusCode::kDataLoss, cause);
    const std::array into = {std::span<std::byte>(page_)};
    EXPECT_THAT(files_[i]->Read(0, into), fails);
    EXPECT_THAT(files_[i]->CheckUnchanged(), fails);
    const Route route = files_[i]->RouteFor(0, kPageBytes, fallbacks_);
    EXPECT_THAT(storage_->NewQueue(1, fallbacks_)->Submit(0, *files_[i], route, 0, into), fails);
    EXPECT_THAT(NewThreadQueue(1, fallbacks_)->Submit(0, *files_[i], route, 0, into), fails);
  }

  alignas(kPageBytes) std::array<std::byte, kPageBytes> page_{};
  rlimit before_{};
  ScratchFolder folder_;
  std::unique_ptr<Storage> storage_ = NewLocalStorage();
  Fallbacks fallbacks_;
  std::vector<std::unique_ptr<File>> files_;
};

TEST_F(ManyFilesTest, ThreadsReadThemAll) {
  WL_EXPECT_OK(ParallelFor(size_t{4} * kFiles, 8,
                           [&](size_t n) { return CheckContents(static_cast<int>(n / 4)); }));
}

TEST_F(ManyFilesTest, QueuesReadThemAllFromTheDisk) {
  for (const bool threads : {false, true}) {
    const std::unique_ptr<ReadQueue> queue =
        threads ? NewThreadQueue(kFiles, fallbacks_) : storage_->NewQueue(kFiles, fallbacks_);
    for (int i = 0; i < kFiles; ++i) {
      const Descriptor fd(open(PathOf(i).c_str(), O_RDONLY));
      sync_file_range(fd.get(), 0, 0, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
      ASSERT_EQ(posix_fadvise(fd.get(), 0, 0, POSIX_FADV_DONTNEED), 0);
      const Route route = files_[i]->RouteFor(0, kPageBytes, fallbacks_);
      WL_ASSERT_OK(queue->Submit(i, *files_[i], route, 0, std::array{std::span<std::byte>(page_)}));
      WL_ASSERT_OK(queue->Wait());
      EXPECT_EQ(std::memcmp(page_.data(), ContentsOf(i).data(), kPageBytes), 0) << i;
    }
  }
}

TEST_F(ManyFilesTest, AFileThatIsReplacedWhileClosedFailsEvenWithItsSizeAndTime) {
  for (const int i : {0, kClosed}) {
    const std::string next = folder_.Write("next", ContentsOf(i + 1));
    fs::last_write_time(next, fs::last_write_time(PathOf(i)));
    fs::rename(next, PathOf(i));
  }
  WL_EXPECT_OK(CheckContents(0));
  ExpectEveryUseToFail(kClosed, "was replaced");
}

TEST_F(ManyFilesTest, AFileThatIsRewrittenWhileClosedFailsEvenWithItsSizeAndTime) {
  const auto time = fs::last_write_time(PathOf(kClosed));
  do {  // Until the file system's clock has ticked.
    folder_.Write(absl::StrCat("v1/", kClosed), ContentsOf(0));
    fs::last_write_time(PathOf(kClosed), time);
  } while (storage_->Open(PathOf(kClosed)).value()->identity() == files_[kClosed]->identity());
  ExpectEveryUseToFail(kClosed, "changed");
}

TEST_F(ManyFilesTest, AFileThatIsTruncatedOrRemovedWhileClosedFails) {
  fs::resize_file(PathOf(kClosed), 1);
  ExpectEveryUseToFail(kClosed, "was truncated");
  fs::remove(PathOf(kClosed));
  ExpectEveryUseToFail(kClosed, "removed");
  ASSERT_EQ(mkfifo(PathOf(kClosed).c_str(), 0600), 0);
  ExpectEveryUseToFail(kClosed, "was replaced");
}

TEST_F(ManyFilesTest, ALinkThatComesToLeadElsewhereIsNoChange) {
  fs::remove(folder_.path() + "/current");
  fs::create_directory_symlink("v2", folder_.path() + "/current");
  WL_EXPECT_OK(CheckContents(kClosed));
}

TEST_F(ManyFilesTest, FilesThatAreDestroyedLeaveNoDescriptorAndMakeRoom) {
  files_.clear();
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd")) {
    EXPECT_THAT(fs::read_symlink(entry).string(), testing::Not(testing::HasSubstr("/v1/")));
  }
  OpenAll();
  fs::remove(PathOf(0));
  WL_EXPECT_OK(CheckContents(0));
}

TEST_F(ManyFilesTest, LeavesRoomInAProgramThatHoldsManyDescriptors) {
  files_.clear();
  std::vector<Descriptor> others;
  do {
    others.emplace_back(open("/dev/null", O_RDONLY));
  } while (others.back().get() < kLimit - 16);
  OpenAll();
  WL_EXPECT_OK(CheckContents(0));

  while (others.back().valid()) others.emplace_back(open("/dev/null", O_RDONLY));
  const absl::Status status = files_[kClosed]->CheckUnchanged();
  others.clear();
  EXPECT_THAT(status, IsError(absl::StatusCode::kResourceExhausted, "ulimit -n"));
}

}  // namespace
}  // namespace weightlift
