#include "base/text.h"

#include "base/testing.h"
#include "base/units.h"

namespace weightlift {
namespace {

TEST(Text, FormatsBytes) {
  EXPECT_EQ(FormatBytes(0), "0 B");
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(512 * kKiB), "512 KiB");
  EXPECT_EQ(FormatBytes(2471628800), "2.30 GiB");
  EXPECT_EQ(FormatBytes(UINT64_MAX), "16.0 EiB");
}

TEST(Text, ParsesSizes) {
  for (const char* text : {"536870912", "512M", "512m", "512MiB", "512Mi", "512 MB", "0.5G"}) {
    WL_ASSERT_OK_AND_ASSIGN(const uint64_t bytes, ParseBytes(text));
    EXPECT_EQ(bytes, 512 * kMiB) << text;
  }
}

TEST(Text, RefusesWhatIsNotASize) {
  for (const char* text : {"", "M", "-1", "12X", "5i", "nan", "inf", "1e30", "1,5G"}) {
    EXPECT_THAT(ParseBytes(text), IsError(absl::StatusCode::kInvalidArgument, "not a size"))
        << text;
  }
}

TEST(Text, EscapesInvalidUtf8) { EXPECT_EQ(Printable("\xe9t\xc3\xa9\xc2"), "\\xe9t\xc3\xa9\\xc2"); }

TEST(Text, EscapesControlCharactersOnly) {
  EXPECT_EQ(Quote("a\x1b[2J\n\xc2\x9b\xc3\xa9"), "'a\\x1b[2J\\x0a\\u009b\xc3\xa9'");
}

TEST(Text, EscapesWhatReordersOrBreaksALine) {
  const std::string controls =
      "\xe2\x80\xae\xe2\x80\xac\xe2\x81\xa6\xe2\x81\xa9\xd8\x9c\xe2\x80\xa8";
  EXPECT_EQ(Printable(controls), R"(\u202e\u202c\u2066\u2069\u061c\u2028)");
  EXPECT_EQ(Printable("\u05d0\u202f\U0001f600"), "\u05d0\u202f\U0001f600");
}

}  // namespace
}  // namespace weightlift
