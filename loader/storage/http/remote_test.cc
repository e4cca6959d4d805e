// The decisions that need no server.
#include <cstdint>
#include <set>

#include "base/testing.h"
#include "base/units.h"
#include "loader/storage/http/index_page.h"
#include "loader/storage/http/range_check.h"
#include "loader/storage/http/read_pacer.h"
#include "loader/storage/http/retry_state.h"
#include "loader/storage/http/url.h"

namespace weightlift {
namespace {

using ::absl::Milliseconds;
using ::absl::Seconds;
using ::absl::StatusCode;

TEST(UrlTest, Escapes) {
  EXPECT_EQ(PercentEncode("a b+%/ü~.", true), "a%20b%2B%25/%C3%BC~.");
  EXPECT_EQ(PercentEncode(std::string_view("/\0", 2), false), "%2F%00");
  EXPECT_EQ(EscapeUrlPath("/a b/%2f/5%/c+d?#"), "/a%20b/%2f/5%25/c+d%3F%23");
  EXPECT_EQ(UnescapeUrl("%41%2%zz+%"), "A%2%zz+%");
}

TEST(UrlTest, RedirectsKeepWhatMayBeSigned) {
  EXPECT_EQ(RedirectTarget("http://a.test/x/y?old", "z w?s=%2B+~").value(),
            "http://a.test/x/z%20w?s=%2B+~");
  EXPECT_EQ(RedirectTarget("https://a.test/", "//b.test/c").value(), "https://b.test/c");
  EXPECT_FALSE(RedirectTarget("https://a.test/", "HTTP://a.test/").ok());
  EXPECT_FALSE(RedirectTarget("http://a.test/", "ftp://a.test/").ok());
}

TEST(NewTryTest, KeepsSecretsToTheirOrigin) {
  const HttpRequest request = {.url = "http://a.test/x",
                               .headers = {{"Authorization", "secret"}},
                               .body = "secret",
                               .signing = AwsSigning{},
                               .range = "0-9"};
  for (const char* same : {"", "http://A.test:80/y"}) {
    const HttpRequest sent = NewTry(request, {.url = same}).value()->request;
    EXPECT_TRUE(sent.signing.has_value() && sent.headers == request.headers) << same;
  }
  for (const char* other :
       {"http://b.test/x", "http://a.test:81/x", "https://a.test/x", "http://a.test@b.test/x"}) {
    const HttpRequest sent = NewTry(request, {.url = other}).value()->request;
    EXPECT_TRUE(!sent.signing.has_value() && sent.headers.empty() && sent.body.empty()) << other;
    EXPECT_EQ(sent.range, "0-9");
  }
}

TEST(RetryStateTest, BacksOffWithJitterAndGivesUpWithTheCause) {
  const HttpTry busy = {.response = {.status = 503}};
  std::set<absl::Duration> firsts;
  for (uint32_t seed = 1; seed <= 5; ++seed) {
    RetryState retry(seed * 100'003);
    firsts.insert(retry.After(busy)->wait);
    absl::Duration last;
    for (int i = 0; i < 9; ++i) last = retry.After(busy)->wait;
    EXPECT_TRUE(last >= Seconds(5) && last <= Seconds(10)) << last;
    EXPECT_THAT(retry.After(busy), IsError(StatusCode::kUnavailable, "HTTP 503; gave up"));
  }
  EXPECT_EQ(firsts.size(), 5);
  EXPECT_LE(*firsts.rbegin(), Milliseconds(50));
}

TEST(RetryStateTest, RetriesAnErrorThatTheRequestKnowsAsTransient) {
  HttpTry attempt = {.request = {.transient_code = [](const HttpResponse& r) { return r.body; }},
                     .response = {.status = 400}};
  RetryState retry(1);
  EXPECT_EQ(retry.After(attempt)->kind, RetryState::Step::kAnswered);
  attempt.response = {.status = 200, .body = "Busy"};
  EXPECT_EQ(retry.After(attempt)->kind, RetryState::Step::kAnswered);
  attempt.response.status = 400;
  for (int i = 0; i < 10; ++i) EXPECT_EQ(retry.After(attempt)->kind, RetryState::Step::kRetry);
  EXPECT_THAT(retry.After(attempt), IsError(StatusCode::kUnavailable, "HTTP 400, Busy; gave up"));
}

TEST(RetryStateTest, ProgressResetsTheCountButNotForEver) {
  const HttpTry cut = {.fault = HttpFault::kBroken, .error = absl::UnavailableError("cut")};
  RetryState retry(1);
  int tries = 1;
  for (; retry.After(cut).ok() && tries < 1000; ++tries) retry.Progressed();
  EXPECT_EQ(tries, 200);
}

TEST(RetryStateTest, GivesUpSoonOnAServerThatNeverAnswered) {
  HttpTry silent = {.fault = HttpFault::kUnreachable, .error = absl::UnavailableError("silence")};
  silent.ended = silent.started + Seconds(7);
  EXPECT_THAT(RetryState(1).After(silent), IsError(StatusCode::kUnavailable, "silence"));
  silent.fault = HttpFault::kBroken;
  WL_EXPECT_OK(RetryState(1).After(silent));
}

TEST(RetryStateTest, HonoursRetryAfterWithinBounds) {
  const auto seconds = [](const std::string& after) {
    const HttpTry busy = {.response = {.status = 429,
                                       .headers = {{"retry-after", after},
                                                   {"date", "Tue, 01 Dec 2026 10:00:00 GMT"}}}};
    return absl::ToInt64Seconds(RetryState(1).After(busy)->wait);
  };
  EXPECT_EQ(seconds("7"), 7);
  EXPECT_EQ(seconds("Tue, 01 Dec 2026 10:00:09 GMT"), 9);
  EXPECT_EQ(seconds("86400"), 300);
  EXPECT_EQ(seconds("-5"), 0);
  EXPECT_EQ(seconds("soon"), 0);
  const HttpTry limited = {
      .response = {.status = 429, .headers = {{"ratelimit", R"("api";r=0;t=55)"}}}};
  EXPECT_EQ(absl::ToInt64Seconds(RetryState(1).After(limited)->wait), 55);
}

TEST(RetryStateTest, AWaitThatWasAskedForDoesNotCount) {
  HttpTry limited = {.request = {.advice_if_limited = "log in"},
                     .response = {.status = 429, .headers = {{"retry-after", "290"}}}};
  RetryState retry(1);
  for (int i = 0; i < 3; ++i) {
    const absl::StatusOr<RetryState::Step> step = retry.After(limited);
    ASSERT_TRUE(step.ok()) << step.status();
    limited.started = limited.ended += step->wait;
  }
  limited.ended += absl::Minutes(3);
  EXPECT_THAT(retry.After(limited), IsError(StatusCode::kUnavailable, "4 attempts; log in"));
}

TEST(RangeCheckTest, RefusesMalformedRanges) {
  EXPECT_EQ(ParseContentRange("bytes 2-4/10")->end, 5);
  for (const char* bad : {"", "bytes */10", "bytes 2-4/*", "bytes 4-2/10", "bytes 2-10/10",
                          "items 2-4/10", "bytes 0-18446744073709551615/18446744073709551615"}) {
    EXPECT_FALSE(ParseContentRange(bad).has_value()) << bad;
  }
}

TEST(RangeCheckTest, TakesAWholeFileOnlyWhenThatWasAskedFor) {
  const HttpResponse whole = {.status = 200, .headers = {{"content-length", "10"}}};
  EXPECT_EQ(CheckRangeResponse(whole, {.size = 10}, 0, 10).value(), 10);
  EXPECT_THAT(CheckRangeResponse(whole, {.size = 10}, 0, 9),
              IsError(StatusCode::kFailedPrecondition, "ignores Range"));
  EXPECT_THAT(CheckRangeResponse(whole, {.size = 9}, 0, 9),
              IsError(StatusCode::kDataLoss, "replaced"));
}

TEST(ReadPacerTest, SplitsSoThatWhatIsOutstandingFillsTheConnections) {
  ReadPacer pacer;
  EXPECT_EQ(pacer.Admit(8), 1);
  EXPECT_EQ(pacer.Admit(4 * kMiB), 4);
  pacer.Admit(244 * kMiB);
  EXPECT_EQ(pacer.Admit(8 * kMiB), 2);
  pacer.Retire(252 * kMiB);
  EXPECT_EQ(pacer.Admit(8 * kMiB), 8);
}

TEST(ReadPacerTest, HedgesOnlyFarBehindPeersOfItsSize) {
  ReadPacer pacer;
  for (int i = 0; i < 10; ++i) pacer.Record(100, Milliseconds(1));
  EXPECT_FALSE(pacer.TakeHedge(kMiB, kMiB, Seconds(100)));
  for (int i = 0; i < 10; ++i) pacer.Record(kMiB, Seconds(5));
  EXPECT_FALSE(pacer.TakeHedge(kMiB, kMiB, Seconds(15)));
  EXPECT_FALSE(pacer.TakeHedge(4 * kMiB, kMiB, Seconds(30)));
  EXPECT_FALSE(pacer.TakeHedge(kMiB, 1000, Seconds(30)));
  EXPECT_TRUE(pacer.TakeHedge(kMiB, kMiB, Seconds(30)));
}

TEST(ReadPacerTest, HedgesStayWithinTheirBudget) {
  ReadPacer pacer;
  int hedges = 0;
  for (int i = 0; i < 1000; ++i) {
    pacer.Record(kMiB, Milliseconds(10));
    hedges += pacer.TakeHedge(kMiB, kMiB, Seconds(30)) ? 1 : 0;
  }
  EXPECT_EQ(hedges, 10);
  pacer.Refund(kMiB);
  EXPECT_TRUE(pacer.TakeHedge(kMiB, kMiB, Seconds(30)));
}

TEST(IndexPageTest, TakesOnlyWhatIsDirectlyInside) {
  EXPECT_THAT(NamesInIndexPage(R"(<a href="../">up</a> <a href="?C=N">sort</a> <a href="sub/">
      <A class=x HREF='./a%20b'> <a href="/m%20n/c&amp;d"> <a href="sub/deep"> <a href="%2E%2E">
      <a href="http://other.test/m%20n/e"> <a href="mailto:x"> <a href="f%2541?download">)",
                               "http://a.test/m%20n/"),
              testing::ElementsAre("a b", "c&d", "f%2541", "sub"));
}

}  // namespace
}  // namespace weightlift
