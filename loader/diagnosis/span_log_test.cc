#include "loader/diagnosis/span_log.h"

#include <algorithm>
#include <array>
#include <random>

#include "absl/strings/str_cat.h"
#include "base/testing.h"
#include "base/units.h"
#include "weightlift/v1/report.pb.h"

namespace weightlift {
namespace {

using std::chrono::microseconds;

TEST(SpanLogTest, KeepsEverySpanWhileThereIsRoom) {
  SpanLog log(2);
  const Instant start(microseconds(5));
  log.Add({log.TrackNamed("a"), "read", start, start + microseconds(2), 7});
  log.Add({log.TrackNamed("b"), "send", start, start + microseconds(3), 9, 4});
  v1::Timeline timeline;
  log.Export(timeline);
  ASSERT_EQ(timeline.spans_size(), 2);
  const v1::Timeline::Span& send = timeline.spans(1);
  EXPECT_EQ(timeline.tracks(static_cast<int>(send.track())), "b");
  EXPECT_EQ(timeline.kinds(static_cast<int>(send.kind())), "send");
  EXPECT_EQ(send.begin_ns(), 5000);
  EXPECT_EQ(send.duration_ns(), 3000);
  EXPECT_EQ(send.bytes(), 9);
  EXPECT_EQ(send.to_host(), 4);
  EXPECT_EQ(send.merged(), 0);
}

TEST(SpanLogTest, ALongLoadOfTheLargestJobStaysSmallAndLosesNoByte) {
  constexpr int kSpans = 20'000;
  SpanLog log(MaxSpansFor(1024));
  std::mt19937 random(1);
  const Instant start(std::chrono::hours(1));
  for (int i = 0; i < kSpans; ++i) {
    const Instant begin = start + i * std::chrono::seconds(1);
    log.Add({log.TrackNamed(absl::StrCat("reader ", random() % 24)),
             std::array{"read", "pack", "checksum", "wait"}[random() % 4], begin,
             begin + microseconds(1), 3});
  }
  v1::Timeline timeline;
  log.Export(timeline);
  EXPECT_LE(timeline.spans_size() * 1024, 1 << 19);
  uint64_t bytes = 0;
  uint64_t spans = 0;
  for (const v1::Timeline::Span& span : timeline.spans()) {
    bytes += span.bytes();
    spans += std::max<uint64_t>(span.merged(), 1);
  }
  EXPECT_EQ(bytes, 3 * kSpans);
  EXPECT_EQ(spans, kSpans);
}

TEST(SpanLogTest, TheLargestTimelineFitsInAnEvent) {
  v1::Timeline timeline;
  v1::Timeline::Span& span = *timeline.add_spans();
  span.set_track(1000);
  span.set_kind(1000);
  span.set_begin_ns(INT64_MIN);
  span.set_duration_ns(UINT64_MAX);
  span.set_bytes(UINT64_MAX);
  span.set_merged(UINT64_MAX);
  span.set_to_host(UINT32_MAX);
  EXPECT_LT(timeline.ByteSizeLong() * MaxSpansFor(1), 2 * kMiB);
}

}  // namespace
}  // namespace weightlift
