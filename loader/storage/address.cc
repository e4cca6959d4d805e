#include "loader/storage/address.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace weightlift {

std::string_view SchemeOf(std::string_view path) {
  const std::string_view scheme = path.substr(0, path.find("://"));
  const auto fits = [](char c) { return absl::ascii_isalnum(c) || c == '+' || c == '-'; };
  return scheme.size() < path.size() && std::ranges::all_of(scheme, fits) ? scheme : "";
}

std::string WithoutSecrets(std::string_view path) {
  const std::string_view scheme = SchemeOf(path);
  // In the names of objects and revisions, these characters are like any other.
  if (scheme.empty() || scheme == "s3" || scheme == "gs" || scheme == "hf")
    return std::string(path);
  std::string_view rest = path.substr(scheme.size() + 3);
  if (const size_t at = rest.substr(0, rest.find('/')).rfind('@'); at != std::string_view::npos) {
    rest.remove_prefix(at + 1);
  }
  return absl::StrCat(scheme, "://", rest.substr(0, rest.find_first_of("?#")));
}

}  // namespace weightlift
