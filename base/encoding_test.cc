#include "base/encoding.h"

#include <string_view>

#include "base/testing.h"

namespace weightlift {
namespace {

template <typename Unit>
std::string BytesOf(std::basic_string_view<Unit> text, bool big_endian) {
  std::string bytes;
  for (const Unit unit : text) {
    for (size_t i = 0; i < sizeof(Unit); ++i) {
      bytes += static_cast<char>(unit >> 8 * (big_endian ? sizeof(Unit) - 1 - i : i));
    }
  }
  return bytes;
}

TEST(DecodeText, GivesTheSameForEachEncoding) {
  const std::string text = "a\u00e9\u20ac\U0001f600";
  EXPECT_EQ(DecodeText(text).value(), text);
  EXPECT_EQ(DecodeText("\ufeff" + text).value(), text);
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(DecodeText(BytesOf<char16_t>(u"\ufeffa\u00e9\u20ac\U0001f600", big_endian)).value(),
              text);
    EXPECT_EQ(DecodeText(BytesOf<char32_t>(U"\ufeffa\u00e9\u20ac\U0001f600", big_endian)).value(),
              text);
  }
}

TEST(DecodeText, HasRoomForTextThatGrows) {
  const std::u16string euros = u"\ufeff" + std::u16string(1000, u'\u20ac');
  EXPECT_EQ(DecodeText(BytesOf<char16_t>(euros, false)).value().size(), 3000U);
}

TEST(DecodeText, AMarkAloneIsEmptyText) {
  for (const std::string& bytes :
       {std::string(), std::string("\ufeff"), BytesOf<char16_t>(u"\ufeff", false),
        BytesOf<char32_t>(U"\ufeff", true)}) {
    EXPECT_EQ(DecodeText(bytes).value(), "");
  }
}

TEST(DecodeText, LeavesUnmarkedBytesToTheirParser) {
  EXPECT_EQ(DecodeText("# caf\xe9").value(), "# caf\xe9");
}

TEST(DecodeText, RefusesPartsOfCharactersAndNonCharacters) {
  constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
  for (const bool big_endian : {false, true}) {
    const std::string utf16 = BytesOf<char16_t>(u"\ufeffa\U0001f600", big_endian);
    EXPECT_THAT(DecodeText(utf16.substr(0, 5)), IsError(kInvalid, "not valid UTF-16"));
    EXPECT_THAT(DecodeText(utf16.substr(0, 6)), IsError(kInvalid, "not valid UTF-16"));
    const std::string utf32 = BytesOf<char32_t>(U"\ufeffa", big_endian);
    EXPECT_THAT(DecodeText(utf32 + "x"), IsError(kInvalid, "not valid UTF-32"));
    EXPECT_THAT(DecodeText(utf32 + "xxxx"), IsError(kInvalid, "not valid UTF-32"));
  }
}

}  // namespace
}  // namespace weightlift
