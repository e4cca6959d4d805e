#include "base/encoding.h"

#include <simdutf.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/strings/str_cat.h"

namespace weightlift {
namespace {

// `convert` takes little-endian units, and gives 0 if they are malformed.
template <typename Unit>
absl::StatusOr<std::string> Transcode(std::string& bytes, bool big_endian,
                                      size_t (*convert)(const Unit*, size_t, char*)) {
  std::vector<Unit> units(bytes.size() / sizeof(Unit));
  for (size_t i = 0; i < units.size(); ++i) {
    char* const unit = &bytes[i * sizeof(Unit)];
    if (big_endian) std::reverse(unit, unit + sizeof(Unit));
    std::memcpy(&units[i], unit, sizeof(Unit));
  }
  std::string text(units.size() * (sizeof(Unit) + 1), '\0');
  text.resize(convert(units.data(), units.size(), text.data()));
  if (bytes.size() % sizeof(Unit) == 0 && text.empty() == units.empty()) return text;
  return absl::InvalidArgumentError(absl::StrCat("it is not valid UTF-", 8 * sizeof(Unit),
                                                 ", which its byte order mark declares"));
}

}  // namespace

absl::StatusOr<std::string> DecodeText(std::string bytes) {
  const simdutf::encoding_type mark = simdutf::BOM::check_bom(bytes.data(), bytes.size());
  bytes.erase(0, simdutf::BOM::bom_byte_size(mark));
  if (mark == simdutf::UTF16_LE || mark == simdutf::UTF16_BE) {
    return Transcode<char16_t>(bytes, mark == simdutf::UTF16_BE, simdutf::convert_utf16le_to_utf8);
  }
  if (mark == simdutf::UTF32_LE || mark == simdutf::UTF32_BE) {
    return Transcode<char32_t>(bytes, mark == simdutf::UTF32_BE, simdutf::convert_utf32_to_utf8);
  }
  return bytes;
}

}  // namespace weightlift
