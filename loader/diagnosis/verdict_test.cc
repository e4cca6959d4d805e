#include "loader/diagnosis/verdict.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/testing.h"

namespace weightlift {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

// Hosts h0 to h2 took 10 s each, of which 1 s was work for the CPU.
class VerdictTest : public ::testing::Test {
 protected:
  VerdictTest() : all_stage_times_(3) {
    report_.set_strategy("exchange");
    for (internal::StageTimes& stage_times : all_stage_times_) {
      stage_times.set_cpu_seconds(1);
      stage_times.set_mean_hold_seconds(0.01);
      report_.add_hosts()->set_seconds(10);
      report_.mutable_hosts()->rbegin()->set_worker_id(absl::StrCat("h", report_.hosts_size() - 1));
    }
  }

  // The sender spends 9 s on sending, and each of these messages is in flight for 1 s.
  void WaitFor(size_t sender, const std::vector<uint32_t>& hosts) {
    all_stage_times_[sender].set_sending_seconds(9);
    for (const uint32_t host : hosts) {
      internal::StageTimes::Recipient& recipient = *all_stage_times_[sender].add_recipients();
      recipient.set_host(host);
      recipient.set_waited_seconds(50);
      recipient.set_mean_flight_seconds(1);
    }
  }

  std::string Verdict() {
    Diagnose(all_stage_times_, report_);
    return absl::StrCat(report_.limited_by(), " ", report_.slowest_host());
  }

  std::vector<std::string> HostLimits() const {
    std::vector<std::string> limits;
    for (const v1::HostReport& host : report_.hosts()) limits.push_back(host.limited_by());
    return limits;
  }

  std::vector<internal::StageTimes> all_stage_times_;
  v1::Report report_;
};

TEST_F(VerdictTest, WithoutAnExchangeEachHostHasALimitOfItsOwn) {
  report_.set_strategy("local");
  all_stage_times_[1].set_storage_seconds(3);
  all_stage_times_[2].set_device_copy_seconds(2);
  EXPECT_EQ(Verdict(), "storage h1");
  EXPECT_THAT(HostLimits(), ElementsAre("cpu", "storage", "device_copy"));
  EXPECT_EQ(report_.hosts(0).stage_seconds().other_hosts(), 0);
}

TEST_F(VerdictTest, WaitingForAnothersStorageIsStorage) {
  all_stage_times_[2].set_storage_seconds(9);
  EXPECT_EQ(Verdict(), "storage h2");
  EXPECT_THAT(HostLimits(), Each("storage"));
  EXPECT_EQ(report_.hosts(0).stage_seconds().other_hosts(), 9);
  EXPECT_EQ(report_.hosts(0).stage_seconds().network(), 0);
}

TEST_F(VerdictTest, ASlowLinkOutOfAHostNamesIt) {
  WaitFor(1, {0, 2});
  EXPECT_EQ(Verdict(), "network h1");
  EXPECT_THAT(HostLimits(), Each("network"));
}

TEST_F(VerdictTest, ASlowLinkIntoAHostNamesItThoughItWasIdle) {
  WaitFor(0, {2});
  WaitFor(1, {2});
  EXPECT_EQ(Verdict(), "network h2");
}

TEST_F(VerdictTest, OneSlowLinkNamesItsSender) {
  WaitFor(1, {0});
  EXPECT_EQ(Verdict(), "network h1");
}

TEST_F(VerdictTest, CreditThatASlowDeviceHoldsBackIsNotTheNetworks) {
  WaitFor(0, {2});
  WaitFor(1, {2});
  all_stage_times_[2].set_device_copy_seconds(7);
  all_stage_times_[2].set_mean_hold_seconds(0.9);
  EXPECT_EQ(Verdict(), "device_copy h2");
  EXPECT_THAT(HostLimits(), Each("device_copy"));
  EXPECT_NEAR(report_.hosts(0).stage_seconds().network(), 0.9, 1e-9);
}

TEST_F(VerdictTest, NorIsTheWaitForRoomAtAFullRecipient) {
  WaitFor(0, {2});
  all_stage_times_[2].set_cpu_seconds(8);
  all_stage_times_[2].set_full_seconds(9);
  EXPECT_EQ(Verdict(), "cpu h2");
}

TEST_F(VerdictTest, ASourcePeerCanBeTheSlowest) {
  report_.add_lenders()->set_worker_id("lender");
  all_stage_times_.emplace_back();
  WaitFor(3, {0, 1, 2});
  EXPECT_EQ(Verdict(), "network lender");
  all_stage_times_[3].Clear();
  all_stage_times_[3].set_device_copy_seconds(9);
  EXPECT_EQ(Verdict(), "device_copy lender");
  EXPECT_EQ(report_.lenders(0).limited_by(), "device_copy");
}

TEST_F(VerdictTest, ARecipientThatIsNoHostIsLeftOut) {
  WaitFor(1, {3});
  EXPECT_EQ(Verdict(), "cpu h0");
}

TEST_F(VerdictTest, ALoadOfNothingIsPutDownToTheCpu) {
  for (internal::StageTimes& stage_times : all_stage_times_) stage_times.Clear();
  EXPECT_EQ(Verdict(), "cpu h0");
}

}  // namespace
}  // namespace weightlift
