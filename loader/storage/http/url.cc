#include "loader/storage/http/url.h"

#include <curl/curl.h>

#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "loader/storage/address.h"
#include "loader/storage/http/http.h"

namespace weightlift {
namespace {

// A URL in libcurl's parser.
class ParsedUrl {
 public:
  // A second URL is relative to the first.
  CURLUcode Set(const std::string& url, unsigned flags) {
    if (absl::StrContains(url, '\0')) return CURLUE_MALFORMED_INPUT;
    return curl_url_set(handle_.get(), CURLUPART_URL, url.c_str(), flags);
  }

  std::string Get(CURLUPart part, unsigned flags = 0) const {
    char* text = nullptr;
    if (curl_url_get(handle_.get(), part, &text, flags) != CURLUE_OK) return "";
    std::string copy = text;
    curl_free(text);
    return copy;
  }

  bool IsWeb() const { return IsSecure() || Get(CURLUPART_SCHEME) == "http"; }
  bool IsSecure() const { return Get(CURLUPART_SCHEME) == "https"; }

 private:
  std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> handle_{curl_url(), curl_url_cleanup};
};

bool StartsWithEscape(std::string_view text) {
  return text.size() >= 3 && text[0] == '%' && absl::ascii_isxdigit(text[1]) &&
         absl::ascii_isxdigit(text[2]);
}

void AppendEscaped(std::string& out, char c, std::string_view also_kept) {
  if (absl::ascii_isalnum(c) || absl::StrContains("-._~", c) || absl::StrContains(also_kept, c)) {
    out += c;
  } else {
    absl::StrAppendFormat(&out, "%%%02X", static_cast<unsigned char>(c));
  }
}

}  // namespace

absl::StatusOr<std::string> UrlOrigin(const std::string& url) {
  ParsedUrl parsed;
  const CURLUcode code = parsed.Set(url, 0);
  if (code != CURLUE_OK || !parsed.IsWeb()) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quote(WithoutSecrets(url)), " is not a valid http:// or https:// address",
                     code == CURLUE_OK ? "" : absl::StrCat(" (", curl_url_strerror(code), ")")));
  }
  return absl::StrCat(parsed.Get(CURLUPART_SCHEME), "://",
                      absl::AsciiStrToLower(parsed.Get(CURLUPART_HOST)), ":",
                      parsed.Get(CURLUPART_PORT, CURLU_DEFAULT_PORT));
}

std::string UrlHost(const std::string& url) {
  ParsedUrl parsed;
  parsed.Set(url, 0);
  const std::string host = parsed.Get(CURLUPART_HOST);
  return std::string(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
}

absl::StatusOr<std::string> RedirectTarget(const std::string& from, const std::string& location) {
  // Some servers leave spaces and UTF-8 as they are. All else must stay, as it may be signed.
  std::string escaped;
  for (const char c : location) AppendEscaped(escaped, c, "!\"#$%&'()*+,/:;<=>?@[\\]^`{|}");
  ParsedUrl parsed;
  const bool valid = parsed.Set(from, 0) == CURLUE_OK;
  const bool was_secure = parsed.IsSecure();
  if (!valid || escaped.empty() || parsed.Set(escaped, 0) != CURLUE_OK || !parsed.IsWeb()) {
    return absl::FailedPreconditionError(
        "the server redirects to something that is no http:// or https:// address");
  }
  if (was_secure && !parsed.IsSecure()) {
    return absl::FailedPreconditionError(
        "the server redirects from https to http, which is not followed");
  }
  return parsed.Get(CURLUPART_URL);
}

std::string PercentEncode(std::string_view text, bool keep_slashes) {
  std::string out;
  for (const char c : text) AppendEscaped(out, c, keep_slashes ? "/" : "");
  return out;
}

std::string EscapeUrlPath(std::string_view path) {
  std::string out;
  for (size_t i = 0; i < path.size(); ++i) {
    AppendEscaped(out, path[i], StartsWithEscape(path.substr(i)) ? "%" : "/!$&'()*+,;=:@");
  }
  return out;
}

std::string UnescapeUrl(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const bool escape = StartsWithEscape(text);
    out += escape ? static_cast<char>(std::stoi(std::string(text.substr(1, 2)), nullptr, 16))
                  : text[0];
    text.remove_prefix(escape ? 3 : 1);
  }
  return out;
}

}  // namespace weightlift
