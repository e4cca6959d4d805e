#include "base/text.h"

#include <utf8_validity.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

namespace weightlift {
namespace {

std::string EscapeInvalidUtf8(std::string_view text) {
  std::string out;
  while (true) {
    const size_t valid = utf8_range::SpanStructurallyValid(text);
    out += text.substr(0, valid);
    if (valid == text.size()) return out;
    absl::StrAppendFormat(&out, "\\x%02x", static_cast<unsigned char>(text[valid]));
    text.remove_prefix(valid + 1);
  }
}

// C0 and C1, and those that break a line or change its direction.
bool IsControl(uint32_t c) {
  return c < 0x20 || (c >= 0x7f && c <= 0x9f) || c == 0x61c || c == 0x200e || c == 0x200f ||
         (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

}  // namespace

std::string FormatBytes(uint64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  int decimals = value < 10 ? 2 : 1;
  if (unit == 0 || value >= 100) decimals = 0;
  return absl::StrFormat("%.*f %s", decimals, value, kUnits[unit]);
}

std::string FormatRate(double bytes_per_second) {
  return bytes_per_second >= 1e9 ? absl::StrFormat("%.2f GB/s", bytes_per_second / 1e9)
                                 : absl::StrFormat("%.1f MB/s", bytes_per_second / 1e6);
}

absl::StatusOr<uint64_t> ParseBytes(std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  std::string_view number = lower;
  absl::ConsumeSuffix(&number, "b");
  const bool needs_prefix = absl::ConsumeSuffix(&number, "i");
  int power = 0;
  if (const size_t at =
          number.empty() ? std::string_view::npos : std::string_view("kmgt").find(number.back());
      at != std::string_view::npos) {
    power = 10 * (static_cast<int>(at) + 1);
    number.remove_suffix(1);
  }
  double value = 0;
  if ((power > 0 || !needs_prefix) && absl::SimpleAtod(number, &value) && value >= 0) {
    value = std::ldexp(value, power);
    if (value < 0x1p62) return static_cast<uint64_t>(value);
  }
  return absl::InvalidArgumentError(
      absl::StrCat(Quote(text), " is not a size; write it like 4096, 512M or 1.5G"));
}

std::string Count(uint64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string ListSome(const std::vector<std::string>& items) {
  const size_t shown = std::min<size_t>(items.size(), 8);
  std::string list = absl::StrJoin(std::span(items).first(shown), ", ");
  if (shown < items.size()) absl::StrAppend(&list, " and ", items.size() - shown, " more");
  return list;
}

std::string Printable(std::string_view text) {
  if (std::ranges::all_of(text, absl::ascii_isprint)) return std::string(text);
  const std::string valid = EscapeInvalidUtf8(text);
  std::string out;
  for (size_t at = 0, size = 0; at < valid.size(); at += size) {
    const auto lead = static_cast<unsigned char>(valid[at]);
    const int ones = std::countl_one(lead);
    size = std::max(ones, 1);
    uint32_t character = lead & (0x7f >> ones);
    for (size_t i = 1; i < size; ++i) character = character << 6 | (valid[at + i] & 0x3f);
    if (!IsControl(character)) {
      out.append(valid, at, size);
    } else if (size == 1) {
      absl::StrAppendFormat(&out, "\\x%02x", character);
    } else {
      absl::StrAppendFormat(&out, "\\u%04x", character);
    }
  }
  return out;
}

std::string Quote(std::string_view text) {
  size_t keep = 300;
  if (text.size() <= keep) return absl::StrCat("'", Printable(text), "'");
  while (keep > 0 && (text[keep] & 0xc0) == 0x80) --keep;  // Do not split a character.
  return absl::StrCat("'", Printable(text.substr(0, keep)), "...'");
}

}  // namespace weightlift
