// The threads of the engine, at work on the same memory and queues.
#include <array>
#include <atomic>
#include <latch>

#include "base/parallel.h"
#include "base/testing.h"
#include "base/totals.h"
#include "base/units.h"
#include "loader/storage/http/testing/range_server.h"
#include "loader/storage/registry.h"

namespace weightlift {
namespace {

constexpr uint64_t kPart = 256 * kKiB;
constexpr uint64_t kParts = 16;

class EngineTest : public testing::Test {
 protected:
  absl::Status Submit(ReadQueue& queue, const File& file, int tag, uint64_t part) {
    const auto into = std::as_writable_bytes(std::span(memory_).subspan(part * kPart, kPart));
    return queue.Submit(tag, file, Route::kBuffered, part * kPart, std::array{into});
  }

  const std::string contents_ = RandomBytes(kParts * kPart, 1);
  std::string memory_ = std::string(contents_.size(), 0);
  const std::unique_ptr<Storage> storage_ = NewAnyStorage();
  const uint64_t retries_before_ = Totals().request_retries;
  Fallbacks fallbacks_;
};

TEST_F(EngineTest, QueuesOnManyThreadsResumeWhatIsCut) {
  constexpr int kThreads = 4;
  constexpr int kDepth = kParts / kThreads;
  const RangeServer server(contents_,
                           [](uint64_t begin, uint64_t end) { return end - begin != kPart; });
  WL_ASSERT_OK_AND_ASSIGN(const auto file, storage_->Open(server.address()));
  WL_EXPECT_OK(ParallelFor(kThreads, kThreads, [&](size_t thread) -> absl::Status {
    const auto queue = storage_->NewQueue(kDepth, fallbacks_);
    for (int tag = 0; tag < kDepth; ++tag) {
      WL_RETURN_IF_ERROR(Submit(*queue, *file, tag, thread * kDepth + tag));
    }
    for (int i = 0; i < kDepth; ++i) WL_RETURN_IF_ERROR(queue->Wait().status());
    return absl::OkStatus();
  }));
  EXPECT_TRUE(memory_ == contents_);
  EXPECT_GE(Totals().request_retries - retries_before_, kParts);
}

TEST_F(EngineTest, AStragglerAndItsHedgeFillTheSameMemory) {
  std::latch rivals(2);
  const RangeServer server(contents_, [&](uint64_t, uint64_t end) {
    if (end == kParts * kPart) rivals.arrive_and_wait();
    return true;
  });
  WL_ASSERT_OK_AND_ASSIGN(const auto file, storage_->Open(server.address()));
  const auto queue = storage_->NewQueue(1, fallbacks_);
  for (uint64_t part = 0; part < kParts; ++part) {
    WL_ASSERT_OK(Submit(*queue, *file, 0, part));
    WL_ASSERT_OK(queue->Wait());
  }
  EXPECT_TRUE(memory_ == contents_);
  EXPECT_EQ(Totals().request_retries, retries_before_);  // So the second try was a hedge.
}

TEST_F(EngineTest, ARedirectIsFollowedWithItsOwnRangeAfterAHedgeHasMovedOn) {
  // The last part is asked for four times: the first try, whose redirect is held back; its hedge,
  // which is cut; the hedge's retry for the rest; and the first try at its link.
  std::atomic<int> asked = 0;
  std::atomic<int> served = 0;
  std::latch hedge_moved_on(1);
  std::latch followed(2);
  const auto midway = [&](uint64_t, uint64_t end) {
    if (end != kParts * kPart) return true;
    const int turn = served++;
    if (turn == 1) hedge_moved_on.count_down();
    if (turn == 1 || turn == 2) followed.arrive_and_wait();
    return turn != 0;
  };
  const RangeServer server(contents_, midway, [&](uint64_t, uint64_t end) {
    if (end != kParts * kPart || asked++ > 0) return false;
    hedge_moved_on.wait();
    return true;
  });
  WL_ASSERT_OK_AND_ASSIGN(const auto file, storage_->Open(server.address()));
  const auto queue = storage_->NewQueue(1, fallbacks_);
  for (uint64_t part = 0; part < kParts; ++part) {
    WL_ASSERT_OK(Submit(*queue, *file, 0, part));
    WL_ASSERT_OK(queue->Wait());
  }
  EXPECT_TRUE(memory_ == contents_);
  EXPECT_EQ(served, 3);
  EXPECT_EQ(server.misused_links(), 0);
}

TEST_F(EngineTest, AQueueThatIsAbortedInMidReadLetsGoOfItsMemory) {
  auto queue = storage_->NewQueue(1, fallbacks_);
  std::latch aborted(1);
  std::latch overwritten(1);
  {
    const RangeServer server(contents_, [&](uint64_t begin, uint64_t) {
      if (begin != kPart) return true;
      queue->Abort();
      aborted.count_down();
      overwritten.wait();
      return true;
    });
    WL_ASSERT_OK_AND_ASSIGN(const auto file, storage_->Open(server.address()));
    WL_ASSERT_OK(Submit(*queue, *file, 0, 1));
    EXPECT_THAT(queue->Wait(), IsError(absl::StatusCode::kCancelled, "given up"));
    aborted.wait();
    queue.reset();
    memory_.assign(memory_.size(), 'x');
    overwritten.count_down();
  }
  EXPECT_EQ(memory_.find_first_not_of('x'), std::string::npos);
}

}  // namespace
}  // namespace weightlift
