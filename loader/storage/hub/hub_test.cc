#include <string>

#include "base/testing.h"
#include "loader/storage/hub/api.h"
#include "loader/storage/hub/documents.h"
#include "loader/storage/hub/hub_address.h"
#include "loader/storage/hub/settings.h"

namespace weightlift {
namespace {

using testing::FieldsAre;
using testing::Optional;

HubSettings SettingsOf(const Variables::Map& variables) {
  return HubSettings::From(Variables(variables));
}

TEST(HubAddressTest, SplitsModelRevisionAndPath) {
  const auto parse = [](std::string_view text) { return ParseHubAddress(text).value(); };
  EXPECT_THAT(parse("hf://org/model"), FieldsAre("org/model", "main", ""));
  EXPECT_THAT(parse("hf://models/org/model/a"), FieldsAre("org/model", "main", "a"));
  EXPECT_TRUE(parse("hf://org/model@" + std::string(64, 'a')).resolved());
  EXPECT_THAT(parse("hf://gpt2/"), FieldsAre("gpt2", "main", ""));
  EXPECT_THAT(parse("hf://gpt2@v1.0/a/b"), FieldsAre("gpt2", "v1.0", "a/b"));
  EXPECT_THAT(parse("hf://org/model/a@b/./c/"), FieldsAre("org/model", "main", "a@b/c"));
  EXPECT_THAT(parse("hf://org/model@refs/pr/1"), FieldsAre("org/model", "refs/pr/1", ""));
  EXPECT_THAT(parse("hf://org/model@refs/pr/1/a"), FieldsAre("org/model", "refs/pr/1", "a"));
  EXPECT_THAT(parse("hf://org/model@my%2Fbranch/a"), FieldsAre("org/model", "my/branch", "a"));
}

TEST(HubAddressTest, RefusesWhatCouldLeaveTheModel) {
  for (const char* text :
       {"hf://", "hf://../x", "hf://a--b", "hf://a/b?c", "hf://a/b@", "hf://@x", "hf://a/b@..",
        "hf://a/b@x%2F..%2F..", "hf://a/b@refs/../..", "hf://a/b/../c", "hf://datasets/a/b",
        "hf://models/models/a", "hf://models/datasets/a/b"}) {
    EXPECT_THAT(ParseHubAddress(text), IsError(absl::StatusCode::kInvalidArgument, text));
  }
}

TEST(HubSettingsTest, TheMostSpecificVariableWins) {
  Variables::Map variables = {{"HOME", "/h"}};
  EXPECT_THAT(SettingsOf(variables),
              FieldsAre("https://huggingface.co", false, "/h/.cache/huggingface/hub", "",
                        "/h/.cache/huggingface/token"));
  variables["XDG_CACHE_HOME"] = "/x";
  EXPECT_EQ(SettingsOf(variables).cache, "/x/huggingface/hub");
  variables.insert({{"HF_HOME", "~/hf"}, {"HF_ENDPOINT", "http://m/"}, {"HF_HUB_OFFLINE", "Yes"}});
  EXPECT_THAT(SettingsOf(variables), FieldsAre("http://m", true, "/h/hf/hub", "", "/h/hf/token"));
  variables.insert({{"HF_HUB_CACHE", "/c"}, {"HF_TOKEN_PATH", "/t"}});
  EXPECT_THAT(SettingsOf(variables), FieldsAre("http://m", true, "/c", "", "/t"));
  variables["HUGGING_FACE_HUB_TOKEN"] = "old";
  EXPECT_EQ(SettingsOf(variables).token, "old");
  variables["HF_TOKEN"] = "new\n";
  EXPECT_EQ(SettingsOf(variables).token, "new");
  variables["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1";
  EXPECT_THAT(SettingsOf(variables), FieldsAre("http://m", true, "/c", "", ""));
}

TEST(HubSettingsTest, ExpandsVariablesThatAreSet) {
  EXPECT_EQ(SettingsOf({{"HF_HUB_CACHE", "$A/${B}c/$C/${/$"}, {"A", "/a"}, {"B", "$A"}}).cache,
            "/a/$Ac/$C/${/$");
}

TEST(HubPagingTest, NeverLeavesTheOrigin) {
  const auto next = [](std::string_view links) { return NextHubPage("https://hub/t?a", links); };
  EXPECT_EQ(next(""), "");
  EXPECT_EQ(next(R"(<https://hub/t?0>; rel="prev")"), "");
  EXPECT_EQ(next(R"(<https://hub/t?0>; rel="prev", <https://hub/u?2>; rel="next")"),
            "https://hub/u?2");
  for (const std::string other :
       {"http://hub", "https://hub:1", "https://hub.x", "https://hub@x"}) {
    EXPECT_EQ(next("<" + other + "/u?2>; rel=next"), "https://hub/t?2");
  }
}

TEST(HubDocumentsTest, TakesOnlyWhatIsWellFormed) {
  const std::string commit(40, 'a');
  EXPECT_THAT(ParseHubCommit(R"({"sha": ")" + commit + R"("})"), Optional(commit));
  EXPECT_FALSE(ParseHubCommit(R"({"sha": "../x"})"));
  EXPECT_THAT(ParseHubPage(R"([{"type": "directory", "path": "d"},
      {"type": "file", "path": "d/f", "size": 133, "lfs": {"size": 9}}])"),
              Optional(HubFiles{{"d/f", {9}}}));
  EXPECT_FALSE(ParseHubPage(R"([{"type": "file", "path": "f", "size": -1}])"));
  EXPECT_FALSE(ParseHubPage("<html>"));
  EXPECT_THAT(ParseHubCachedListing(R"({"format_version": 1, "files": {"f": {"size": 2}}})"),
              Optional(HubFiles{{"f", {2}}}));
  EXPECT_FALSE(ParseHubCachedListing(R"({"format_version": 2, "files": {}})"));
}

}  // namespace
}  // namespace weightlift
