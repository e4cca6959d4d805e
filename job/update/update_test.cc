#include <array>
#include <cstring>
#include <random>
#include <thread>

#include "base/testing.h"
#include "job/update/delta.h"
#include "job/update/publisher.h"
#include "job/update/subscriber.h"

namespace weightlift {
namespace {

std::span<std::byte> AsBytes(std::string& text) { return std::as_writable_bytes(std::span(text)); }

TEST(DeltaTest, GivesTheNextBytesOrDeclines) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test repeats.
  int encoded = 0;
  for (int round = 0; round < 400; ++round) {
    const uint32_t width = 1 << round % 4;
    std::string base = RandomBytes(size_t{width} * (1 + random() % 3000), round);
    std::string next = base;
    for (size_t changes = random() % next.size() >> random() % 8; changes > 0; --changes)
      ++next[random() % next.size()];
    std::vector<std::byte> delta;
    if (!EncodeDelta(AsBytes(base), AsBytes(next), width, delta)) continue;
    ++encoded;
    EXPECT_LE(delta.size(), next.size() / 2);
    ASSERT_TRUE(ApplyDelta(delta, width, AsBytes(base)));
    ASSERT_TRUE(base == next) << round;
    if (delta.empty()) continue;
    EXPECT_FALSE(ApplyDelta(std::span(delta).first(delta.size() - 1), width, AsBytes(base)));
    EXPECT_FALSE(ApplyDelta(delta, width, {}));
  }
  EXPECT_GT(encoded, 200);
  EXPECT_LT(encoded, 400);
}

// A publisher of one matrix of 16-bit values, of which subscribers want the right half.
class UpdateTest : public testing::Test {
 protected:
  static constexpr uint64_t kRows = 700;
  static constexpr uint64_t kColumns = 1024;

  // A subscriber's rank.
  struct Taker {
    std::unique_ptr<Subscriber> subscriber;
    std::shared_ptr<Mirror> mirror;
  };

  uint64_t Publish() {
    const LiveView view = {.address = reinterpret_cast<Address>(values_.data()),
                           .element_bytes = 2,
                           .shape = {kRows, kColumns},
                           .strides = {kColumns, 1}};
    const std::vector<LiveTensor> tensors = {{.name = "w",
                                              .dtype = "I16",
                                              .shape = view.shape,
                                              .boxes = {{.origin = {0, 0}, .view = view}}}};
    return publisher_->Publish(std::span(tensors), "", {}).value();
  }

  Taker NewTaker() {
    const PublishedVersion version =
        PublishedVersion::Await(publisher_->address(), 1, false, absl::Seconds(60), nullptr, {})
            .value();
    const Slice half = {
        .origin = {0, kColumns / 2}, .shape = {kRows, kColumns / 2}, .dtype = DType::kI16};
    return {Subscriber::Open(publisher_->address(), "127.0.0.1").value(),
            Mirror::Create(version.layout, {&half, 1}, false).value()};
  }

  internal::UpdateReport Fetch(const Taker& taker, uint64_t version) {
    internal::UpdateReport report = taker.subscriber->Fetch(taker.mirror, version, {}).value();
    for (uint64_t row = 0; row < kRows; ++row) {
      EXPECT_EQ(std::memcmp(&taker.mirror->bytes()[row * kColumns],
                            &values_[(2 * row + 1) * kColumns], kColumns),
                0)
          << row;
    }
    return report;
  }

  std::string values_ = RandomBytes(2 * kRows * kColumns, 1);
  const std::unique_ptr<Publisher> publisher_ =
      Publisher::Open(GroupSession::Open({}).value(), {.ip = "127.0.0.1"}, {}).value();
};

TEST_F(UpdateTest, RanksThatFetchAtOnceRelayWholeChunksAndDeltas) {
  ASSERT_EQ(Publish(), 1);
  const std::array takers = {NewTaker(), NewTaker(), NewTaker()};
  for (uint64_t version = 1; version < 4; version = Publish()) {
    std::array<internal::UpdateReport, 3> reports;
    {
      std::array<std::jthread, 3> threads;
      for (size_t i = 0; i < 3; ++i)
        threads[i] = std::jthread([&, i] { reports[i] = Fetch(takers[i], version); });
    }
    uint64_t relayed = 0;
    for (const internal::UpdateReport& report : reports) {
      EXPECT_EQ(report.whole_bytes(), version == 1 ? kRows * kColumns : 0);
      EXPECT_EQ(report.delta_bytes(), version == 1 ? 0 : kUpdateChunkBytes);
      relayed += report.relayed_bytes();
    }
    EXPECT_GE(relayed, kRows * kColumns);
    ++values_[kColumns + version];
  }
}

TEST_F(UpdateTest, ABaseThatDiffersIsFoundAndTheChunkComesWhole) {
  ASSERT_EQ(Publish(), 1);
  const Taker taker = NewTaker();
  Fetch(taker, 1);
  const_cast<std::byte&>(taker.mirror->bytes()[99]) ^=
      std::byte{1};  // NOLINT(cppcoreguidelines-pro-type-const-cast)
  ++values_[kColumns];
  EXPECT_EQ(Fetch(taker, Publish()).whole_bytes(), kUpdateChunkBytes);
}

TEST_F(UpdateTest, AnOldVersionIsDroppedAndARelayThatHasGoneIsPassedOver) {
  for (int i = 0; i < 3; ++i) Publish();
  const Taker taker = NewTaker();
  EXPECT_TRUE(absl::IsNotFound(taker.subscriber->Fetch(taker.mirror, 1, {}).status()));
  Fetch(NewTaker(), 2);
  EXPECT_EQ(Fetch(taker, 2).relayed_bytes(), 0);
}

TEST_F(UpdateTest, ARequestBeyondTheSnapshotIsRefused) {
  internal::UpdateRequest request;
  request.mutable_pull()->set_version(Publish());
  internal::WantedChunk& chunk = *request.mutable_pull()->add_chunks();
  chunk.set_element_bytes(1);
  chunk.add_shape(2);
  chunk.add_strides(UINT64_MAX);
  WL_ASSERT_OK_AND_ASSIGN(const auto stream, MessageStream::Dial(publisher_->address(), {}));
  EXPECT_TRUE(absl::IsDataLoss(Ask(*stream, request).status()));
}

}  // namespace
}  // namespace weightlift
