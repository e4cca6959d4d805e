// The shared wording of refusals and warnings.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace weightlift {

inline constexpr std::string_view kFetchAgain = "; download or copy it again";
inline constexpr std::string_view kFetchOrSaveAgain =
    "; download the checkpoint again, or save it again with the safetensors package";

// An INVALID_ARGUMENT of the concatenated parts.
template <typename... Parts>
absl::Status Refusal(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// "'a', 'b' and 7 more".
inline std::string QuoteSome(std::span<const std::string> names, size_t most = 5) {
  std::string out;
  for (size_t i = 0; i < names.size(); ++i) {
    if (i == most) return absl::StrCat(out, " and ", names.size() - most, " more");
    if (i > 0) out += i + 1 == names.size() ? " and " : ", ";
    out += Quote(names[i]);
  }
  return out;
}

}  // namespace weightlift
