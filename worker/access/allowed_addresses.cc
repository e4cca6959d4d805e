#include "worker/access/allowed_addresses.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "loader/checkpoint/messages.h"
#include "loader/storage/address.h"
#include "loader/storage/http/url.h"

namespace weightlift {
namespace {

std::string WithoutRevision(std::string_view address) {
  std::string rest(address);
  const size_t at = rest.find('@');
  if (SchemeOf(address) != "hf" || at == std::string::npos ||
      std::ranges::count(address.substr(0, at), '/') > 3) {
    return rest;
  }
  rest.erase(at, rest.find('/', at) - at);
  return rest;
}

// Whether the address could climb out of a prefix. Servers differ in what they decode and take for
// a separator, so this assumes the most.
bool MayClimb(std::string_view address) {
  const std::string decoded =
      absl::StrReplaceAll(absl::AsciiStrToLower(address),
                          {{"%2e", "."}, {"%2f", "/"}, {"%5c", "/"}, {"\\", "/"}, {";", "/"}});
  const std::vector<std::string_view> parts = absl::StrSplit(decoded, '/');
  return std::ranges::count(parts, "..") > 0 || absl::StrContains(decoded, "%25") ||
         std::ranges::any_of(decoded, absl::ascii_iscntrl);
}

// Empty if it is no web address.
std::string CanonicalUrl(const std::string& url) {
  if (!IsAddress(url)) return "";
  const size_t start = std::min(url.find_first_of("/?#", SchemeOf(url).size() + 3), url.size());
  const absl::StatusOr<std::string> origin = UrlOrigin(url.substr(0, start));
  const std::string path = url.substr(start, url.find_first_of("?#", start) - start);
  return origin.ok() ? *origin + EscapeUrlPath(absl::StripSuffix(path, "/")) : "";
}

}  // namespace

absl::StatusOr<std::string> ParseAddressPrefix(std::string_view prefix) {
  const std::string shown = WithoutSecrets(prefix);
  if (shown != prefix || (SchemeOf(prefix) == "hf" && absl::StrContains(prefix, '@')) ||
      MayClimb(prefix)) {
    return Refusal("--allow ", Quote(shown), ": a prefix has no password, query, revision or '..'");
  }
  return std::string(absl::StripSuffix(WithoutRepositoryType(prefix), "/"));
}

bool IsUnderAddress(std::string_view address, std::string_view prefix) {
  if (MayClimb(address) || WithoutSecrets(address) != address) return false;
  const std::string short_form = WithoutRepositoryType(address);
  address = short_form;
  // A revision that has slashes could pass for the start of a path.
  if (SchemeOf(address) == "hf" && absl::StrContains(address, "@refs/")) {
    address = address.substr(0, address.find("@refs/") + 1);
  }
  const std::string plain = WithoutRevision(address);
  std::string_view rest = plain;
  return absl::ConsumePrefix(&rest, prefix) && (rest.empty() || rest.starts_with('/'));
}

bool IsRedirectUnder(const std::string& url, const std::vector<std::string>& prefixes) {
  const std::string target = CanonicalUrl(url);
  return std::ranges::any_of(prefixes, [&](const std::string& given) {
    const std::string prefix = CanonicalUrl(given);
    return !prefix.empty() && IsUnderAddress(target, prefix);
  });
}

}  // namespace weightlift
