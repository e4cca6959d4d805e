#include "worker/resident/history_log.h"

#include <array>
#include <filesystem>
#include <fstream>

#include "base/testing.h"

namespace weightlift {
namespace {

class HistoryLogTest : public testing::Test {
 protected:
  static internal::NameHistory History(const std::string& name, uint64_t version,
                                       uint64_t first_weights = 0) {
    internal::NameHistory history;
    history.set_name(name);
    history.set_last_version(version);
    history.set_first_weights(first_weights);
    return history;
  }

  internal::NameHistory AfterRestart(const std::string& name) const {
    HistoryLog log;
    WL_EXPECT_OK(log.KeepIn(path_));
    return log.histories().Of(name);
  }

  ScratchFolder folder_;
  std::string path_ = folder_.path() + "/log";
};

TEST_F(HistoryLogTest, OutlastsItsWorkerAndALineThatWasCutShort) {
  HistoryLog log;
  WL_ASSERT_OK(log.KeepIn(path_));
  for (const auto& news : {History("a", 1), History("a", 1, 0xab), History("b", 7), History("a", 2),
                           History("b", 3)}) {
    WL_ASSERT_OK(log.Add(news));
  }
  std::ofstream(path_, std::ios::app) << "b 8";
  for (int restart = 0; restart < 2; ++restart) {
    EXPECT_EQ(AfterRestart("a").last_version(), 2U);
    EXPECT_EQ(AfterRestart("a").first_weights(), 0xabU);
    EXPECT_EQ(AfterRestart("b").last_version(), 7U);
  }
}

TEST_F(HistoryLogTest, RefusesAFileThatIsNotItsOwn) {
  for (const char* text : {"a 1\n", "a -1 0\n", "a 18446744073709551615 0\n", "a 1 z\n"}) {
    std::ofstream(path_) << text;
    EXPECT_THAT(HistoryLog().KeepIn(path_),
                IsError(absl::StatusCode::kFailedPrecondition, "damaged"));
  }
  std::filesystem::create_symlink(path_, path_ + "-link");
  EXPECT_THAT(HistoryLog().KeepIn(path_ + "-link"),
              IsError(absl::StatusCode::kFailedPrecondition, "not a regular file"));
}

TEST(NameHistories, WorkersThatRememberDifferentWeightsLeaveNoneSafe) {
  std::array<internal::LoadRecord, 2> records;
  NameHistories histories;
  for (internal::LoadRecord& record : records) {
    record.mutable_request()->set_name("m");
    record.add_hosts()->set_devices(2);
    record.set_fingerprint(&record == records.data() ? "one" : "another");
    EXPECT_TRUE(histories.Merge(HistoryAtCommit(record)));
    EXPECT_FALSE(histories.Merge(HistoryAtCommit(record)));
  }
  for (internal::LoadRecord& record : records) {
    EXPECT_FALSE(CouldMix(record));
    record.set_first_weights(histories.Of("m").first_weights());
    EXPECT_TRUE(CouldMix(record));
  }
}

}  // namespace
}  // namespace weightlift
