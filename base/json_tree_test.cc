#include "base/json_tree.h"

#include <simdjson.h>

#include <random>
#include <utility>

#include "base/limits.h"
#include "base/testing.h"

namespace weightlift {
namespace {

using enum JsonTree::Kind;

TEST(JsonTree, HoldsEachKindOfValue) {
  WL_ASSERT_OK_AND_ASSIGN(
      const JsonTree tree,
      ParseJsonTree(
          R"( {"a": 1, "list": [true, null, -2.5e3, {}], "\u0061": "\"\ud83d\ude00\n"} )"));
  EXPECT_EQ(tree["a"].text, "\"\U0001f600\n");
  EXPECT_TRUE(tree["list"]["0"].is_true());
  EXPECT_FALSE(tree["list"]["1"].present());
  EXPECT_EQ(tree["list"]["1"].text, "");
  EXPECT_EQ(tree["list"]["2"].kind, kNumber);
  EXPECT_EQ(tree["list"]["2"].text, "-2.5e3");
  EXPECT_EQ(tree["list"]["3"].kind, kObject);
  EXPECT_FALSE(tree["absent"]["too"].present());
}

TEST(JsonTree, PythonsNumbersBecomeStrings) {
  for (const std::string word : {"NaN", "-Infinity", "1000000000000000000000000000000"}) {
    WL_ASSERT_OK_AND_ASSIGN(const JsonTree tree, ParseJsonTree("{\"a\": " + word + "}"));
    EXPECT_EQ(tree["a"].kind, kString);
    EXPECT_EQ(tree["a"].text, word);
  }
}

TEST(JsonTree, IsAnObject) {
  WL_EXPECT_OK(ParseJsonTree("\ufeff{}"));
  EXPECT_EQ(ParseJsonTree("[]").status().message(), "it is not a JSON object");
}

TEST(JsonSyntax, GivesThePlaceAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> mistakes = {
      {"", "1, column 1: it ends too early"},
      {"{\"a\": [1,\n", "2, column 1: it ends too early"},
      {R"({"a": "b)", "1, column 9: it ends too early"},
      {R"({"a": "\)", "1, column 9: it ends too early"},
      {"{\"a\": 1,\r\n}", "2, column 1: a comma before the closing bracket"},
      {"[1, ]", "1, column 5: a comma before the closing bracket"},
      {"{\"a\": 1\n \"b\": 2}", "2, column 2: expected ',' or '}'"},
      {"[\"\u00e9\U0001f600\" 2]", "1, column 7: expected ',' or ']'"},
      {"[1}", "1, column 3: expected ',' or ']'"},
      {"[,1]", "1, column 2: expected a value"},
      {"[True]", "1, column 2: expected a value"},
      {"[01]", "1, column 2: expected a value"},
      {"{a: 1}", "1, column 2: expected a name in double quotes"},
      {R"({"a" 1})", "1, column 6: expected ':'"},
      {"{\n  // mine\n}", "2, column 3: a comment"},
      {"[1/* mine */]", "1, column 3: a comment"},
      {"{'a': 1}", "1, column 2: a single quote"},
      {"[\"a\nb\"]", "1, column 4: a line break in a string"},
      {"[\"a\tb\"]", "1, column 4: a control character in a string"},
      {R"(["a\.b"])", R"(1, column 4: a lone backslash, which JSON writes as \\)"},
      {R"(["\ud800"])", R"(1, column 2: a string with a bad \u escape)"},
      {"[\"caf\xe9\"]", "1, column 6: a byte that is not UTF-8"},
      {"{}\n{}", "2, column 1: text after the end"},
  };
  for (const auto& [text, end] : mistakes) {
    EXPECT_EQ(CheckJsonSyntax(text).message(), "it is not valid JSON at line " + end) << text;
    EXPECT_EQ(ParseJsonTree(text).status(), CheckJsonSyntax(text)) << text;
  }
}

TEST(JsonSyntax, LimitsNesting) {
  const std::string deepest = std::string(kMaxNesting, '[') + std::string(kMaxNesting, ']');
  WL_EXPECT_OK(CheckJsonSyntax(deepest));
  EXPECT_TRUE(IsOverLimit(CheckJsonSyntax(deepest, 1)));
  EXPECT_TRUE(IsOverLimit(CheckJsonSyntax(std::string(1'000'000, '['))));
}

TEST(JsonSyntax, AgreesWithSimdjsonOnDamagedDocuments) {
  constexpr std::string_view kSyntax = "019{}[]\",:-+.eu\\/ \n";
  simdjson::dom::parser parser;
  for (int seed = 0; seed < Rounds(20'000); ++seed) {
    std::mt19937 random(seed);
    std::string text = R"({"a": [1, -2.5e3, true, null, []], "b\n": {"c": "\u00e9\\", "": {}}})";
    for (size_t n = 1 + random() % 3; n > 0; --n) {
      const char c =
          random() % 8 == 0 ? static_cast<char>(random()) : kSyntax[random() % kSyntax.size()];
      const size_t at = random() % text.size();
      const size_t removed = random() % 2;
      text.replace(at, removed, random() % 2, c);
    }
    ASSERT_EQ(CheckJsonSyntax(text).ok(), parser.parse(text).error() == simdjson::SUCCESS) << text;
  }
}

}  // namespace
}  // namespace weightlift
