// These only decide: nothing is connected to, and no name is looked up.
#include "loader/storage/http/redirect_policy.h"

#include <memory>

#include "base/testing.h"
#include "loader/storage/http/retry_state.h"

namespace weightlift {
namespace {

using ::absl::StatusCode;

TEST(RedirectTest, SpellingsDoNotLeadInwards) {
  const auto follow = [](const std::string& from, const std::string& host) {
    const HttpTry moved = {
        .request = {.url = "http://" + from + "/x"},
        .response = {.status = 302, .headers = {{"location", "//" + host + ":81/y"}}}};
    return RetryState(1).After(moved).status();
  };
  for (const char* host :
       {"127.0.0.1", "127.9.1", "2130706433", "0x7f.1", "0.0.0.0", "LocalHost.", "a.localhost",
        "a.test@localhost", "%6cocalhost", "[::1]", "[::]", "[::ffff:127.0.0.1]"}) {
    EXPECT_THAT(follow("a.test", host), IsError(StatusCode::kFailedPrecondition, "loopback"))
        << host;
    WL_EXPECT_OK(follow("localhost", host));
  }
  for (const char* host :
       {"169.254.0.7", "0xA9FE0007", "[fe80::7]", "[fe80::7%25lo]", "[::ffff:a9fe:7]"}) {
    for (const char* from : {"a.test", "127.0.0.1"}) {
      EXPECT_THAT(follow(from, host), IsError(StatusCode::kFailedPrecondition, "link-local"))
          << host;
    }
  }
  for (const char* host :
       {"b.test", "localhost.test", "127.0.0.1.test", "192.0.2.1", "[2001:db8::1]"}) {
    WL_EXPECT_OK(follow("a.test", host));
  }
}

TEST(ZoneTest, KnowsTheEdgesOfEachRange) {
  for (const char* ip :
       {"9.255.255.255", "11.0.0.0", "172.15.255.255", "172.32.0.0", "100.63.255.255",
        "100.128.0.0", "223.255.255.255", "2001:db8::1", "64:ff9b::192.0.2.1"}) {
    EXPECT_EQ(ZoneOfHost(ip), Zone::kPublic) << ip;
  }
  for (const char* ip :
       {"10.0.0.0", "172.16.0.0", "172.31.255.255", "192.168.7.7", "100.127.255.255", "240.0.0.1",
        "fc00::1", "::2", "::ffff:10.0.0.1", "64:ff9b::10.0.0.1"}) {
    EXPECT_EQ(ZoneOfHost(ip), Zone::kPrivate) << ip;
  }
  for (const char* ip : {"169.254.0.7", "febf::7", "fd00:ec2::7"}) {
    EXPECT_EQ(ZoneOfHost(ip), Zone::kLinkLocal) << ip;
  }
}

// The try that follows a redirect to `url`, by a server that was reached in `zone`.
absl::StatusOr<std::shared_ptr<HttpTry>> Redirected(Zone zone, const std::string& url,
                                                    bool to_store = false,
                                                    const HttpSettings& settings = {}) {
  const HttpTry moved = {.request = {.url = "http://a.test/x", .to_store = to_store},
                         .settings = std::make_shared<HttpSettings>(settings),
                         .zone = zone,
                         .response = {.status = 302, .headers = {{"location", url}}}};
  WL_ASSIGN_OR_RETURN(const RetryState::Step step, RetryState(1).After(moved));
  return NewTry(moved.request, step.target);
}

TEST(RedirectTest, ANameIsJudgedByItsAddress) {
  const auto from_afar = Redirected(Zone::kPublic, "http://b.test/").value();
  WL_EXPECT_OK(CheckConnection(*from_afar, Zone::kPrivate));
  EXPECT_THAT(CheckConnection(*from_afar, Zone::kLoopback),
              IsError(StatusCode::kFailedPrecondition, "loopback"));
  const auto from_here = Redirected(Zone::kLoopback, "http://b.test/").value();
  WL_EXPECT_OK(CheckConnection(*from_here, Zone::kLoopback));
  EXPECT_THAT(CheckConnection(*from_here, Zone::kLinkLocal),
              IsError(StatusCode::kFailedPrecondition, "link-local"));
}

class ConfinedTest : public testing::Test {
 protected:
  ConfinedTest() { ConfineRedirects(&is_allowed_); }
  ~ConfinedTest() override { ConfineRedirects(nullptr); }

  static auto NeedsAllow() { return IsError(StatusCode::kPermissionDenied, "--allow"); }

 private:
  const AddressFilter is_allowed_ = [](const std::string& url) {
    return url.ends_with("/allowed");
  };
};

TEST_F(ConfinedTest, AWebServerLeadsOnlyToWhatIsPublicOrAllowed) {
  for (const Zone from : {Zone::kPublic, Zone::kPrivate, Zone::kLoopback}) {
    const auto other = Redirected(from, "https://cdn.test/other").value();
    WL_EXPECT_OK(CheckConnection(*other, Zone::kPublic));
    EXPECT_THAT(CheckConnection(*other, Zone::kPrivate), NeedsAllow());
    EXPECT_THAT(Redirected(from, "http://10.0.0.1/other"), NeedsAllow());
    const auto allowed = Redirected(from, "https://cdn.test/allowed").value();
    WL_EXPECT_OK(CheckConnection(*allowed, Zone::kLoopback));
    EXPECT_FALSE(CheckConnection(*allowed, Zone::kLinkLocal).ok());
  }
}

TEST_F(ConfinedTest, AStoreLeadsNoFurtherInThanItself) {
  const auto of_hub = Redirected(Zone::kPublic, "https://cdn.test/", /*to_store=*/true).value();
  WL_EXPECT_OK(CheckConnection(*of_hub, Zone::kPublic));
  WL_EXPECT_OK(CheckProxyUse(*of_hub));
  EXPECT_THAT(CheckConnection(*of_hub, Zone::kPrivate), NeedsAllow());
  const auto of_mirror = Redirected(Zone::kPrivate, "https://cdn.test/", /*to_store=*/true).value();
  WL_EXPECT_OK(CheckConnection(*of_mirror, Zone::kPrivate));
  EXPECT_THAT(CheckConnection(*of_mirror, Zone::kLoopback), NeedsAllow());
}

TEST_F(ConfinedTest, AProxyIsUsedOnlyForAPublicAddressWithACertificate) {
  const auto through_proxy = [](const std::string& url) {
    return CheckProxyUse(*Redirected(Zone::kPublic, url, /*to_store=*/false,
                                     {.http_proxy = "proxy", .https_proxy = "proxy"})
                              .value());
  };
  WL_EXPECT_OK(through_proxy("https://192.0.2.1/"));
  WL_EXPECT_OK(through_proxy("http://b.test/allowed"));
  EXPECT_THAT(through_proxy("http://192.0.2.1/"), NeedsAllow());
}

TEST_F(ConfinedTest, OnlyCredentialsComeFromANameOfALinkLocalAddress) {
  const auto connect = [](const HttpRequest& request, Zone zone) {
    return CheckConnection(*NewTry(request, {}).value(), zone);
  };
  WL_EXPECT_OK(connect({.url = "http://a.test/"}, Zone::kLoopback));
  EXPECT_FALSE(connect({.url = "http://a.test/"}, Zone::kLinkLocal).ok());
  WL_EXPECT_OK(connect({.url = "http://a.test/", .follow_redirects = false}, Zone::kLinkLocal));
}

}  // namespace
}  // namespace weightlift
