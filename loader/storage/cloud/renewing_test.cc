#include "loader/storage/cloud/renewing.h"

#include <future>
#include <thread>
#include <vector>

#include "base/testing.h"

namespace weightlift {
namespace {

class RenewingTest : public testing::Test {
 protected:
  std::string Current() { return renewing_.Get().value()->origin; }

  absl::Time now_ = absl::UnixEpoch();
  absl::Duration life_ = absl::Hours(1);
  int issued_ = 0;
  std::function<absl::StatusOr<Credential>()> issue_ = [this] {
    return Credential{.origin = std::to_string(++issued_), .expires = now_ + life_};
  };
  Renewing<Credential> renewing_{[this] { return issue_(); }, [this] { return now_; }};
};

TEST_F(RenewingTest, RenewsShortlyBeforeExpiry) {
  EXPECT_EQ(Current(), "1");
  now_ += absl::Minutes(54);
  EXPECT_EQ(Current(), "1");
  now_ += absl::Minutes(2);
  EXPECT_EQ(Current(), "2");
}

TEST_F(RenewingTest, DoesNotRenewShortLivedOrExpiredOnesForEachRequest) {
  life_ = absl::Minutes(2);
  EXPECT_EQ(Current(), "1");
  now_ += absl::Seconds(50);
  EXPECT_EQ(Current(), "1");
  now_ += absl::Seconds(20);
  life_ = -absl::Hours(1);
  EXPECT_EQ(Current(), "2");
  EXPECT_EQ(Current(), "2");
}

TEST_F(RenewingTest, LooksAgainForThoseThatNeverExpire) {
  life_ = absl::InfiniteDuration();
  EXPECT_EQ(Current(), "1");
  now_ += absl::Minutes(6);
  EXPECT_EQ(Current(), "2");
}

TEST_F(RenewingTest, OutlastsAnIssuersFaultUntilExpiry) {
  EXPECT_EQ(Current(), "1");
  int failures = 0;
  issue_ = [&] {
    ++failures;
    return absl::UnavailableError("down");
  };
  now_ += absl::Minutes(56);
  EXPECT_EQ(Current(), "1");
  EXPECT_EQ(Current(), "1");
  EXPECT_EQ(failures, 1);
  now_ += absl::Minutes(5);
  EXPECT_THAT(renewing_.Get(), IsError(absl::StatusCode::kUnavailable, "down"));
}

TEST_F(RenewingTest, DoesNotTurnAnonymousBeforeExpiry) {
  EXPECT_EQ(Current(), "1");
  issue_ = [] { return Credential(); };
  now_ += absl::Minutes(56);
  EXPECT_EQ(Current(), "1");
  now_ += absl::Minutes(5);
  EXPECT_EQ(Current(), "");
}

TEST_F(RenewingTest, RenewsOnceForAllThreadsThatWereRefused) {
  for (const bool named : {true, false}) {
    const auto stale = named ? renewing_.Get().value() : nullptr;
    const std::string next = std::to_string(issued_ + 1);
    std::vector<std::jthread> threads(8);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] { EXPECT_EQ(renewing_.Replace(stale).value()->origin, next); });
    }
    threads.clear();
  }
  EXPECT_EQ(issued_, 3);
  now_ += absl::Minutes(1);
  EXPECT_EQ(renewing_.Replace(nullptr).value()->origin, "4");
}

TEST_F(RenewingTest, AnEarlyRenewalHoldsUpNoOtherThread) {
  EXPECT_EQ(Current(), "1");
  now_ += absl::Minutes(56);
  issue_ = [&] {
    EXPECT_EQ(std::async(std::launch::async, [&] { return Current(); }).get(), "1");
    return Credential{.origin = "new"};
  };
  EXPECT_EQ(Current(), "new");
}

}  // namespace
}  // namespace weightlift
