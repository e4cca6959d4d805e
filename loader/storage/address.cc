#include "loader/storage/address.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace weightlift {

std::string_view SchemeOf(std::string_view path) {
  const std::string_view scheme = path.substr(0, path.find("://"));
  const auto fits = [](char c) { return absl::ascii_isalnum(c) || c == '+' || c == '-'; };
  return scheme.size() < path.size() && std::ranges::all_of(scheme, fits) ? scheme : "";
}

std::string WithoutSecrets(std::string_view path) {
  const std::string_view scheme = SchemeOf(path);
  if (scheme.empty()) return std::string(path);
  std::string_view rest = path.substr(scheme.size() + 3);
  const std::string_view authority = rest.substr(0, rest.find('/'));
  // In the names of objects and revisions, '@', '?' and '#' are like any other character.
  const bool web = scheme != "s3" && scheme != "gs" && scheme != "hf";
  size_t at = web ? authority.rfind('@') : std::string_view::npos;
  if (const size_t colon = authority.find(':');
      at == std::string_view::npos && colon != std::string_view::npos) {
    // What is not a port is a password, even with a slash in it.
    const bool port =
        authority.starts_with('[') ||
        std::ranges::all_of(authority.substr(colon + 1, authority.find_first_of("?#") - colon - 1),
                            absl::ascii_isdigit);
    if (!web || !port) at = rest.find('@', colon);
  }
  if (at != std::string_view::npos) rest.remove_prefix(at + 1);
  return absl::StrCat(scheme, "://", web ? rest.substr(0, rest.find_first_of("?#")) : rest);
}

std::string WithoutRepositoryType(std::string_view path) {
  if (path == "hf://models") return "hf://";
  return absl::ConsumePrefix(&path, "hf://models/") ? absl::StrCat("hf://", path)
                                                    : std::string(path);
}

}  // namespace weightlift
