#include "loader/storage/cloud/issuers.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/small_file.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/storage/http/retry_state.h"
#include "re2/re2.h"

namespace weightlift {

std::string EncodeForm(const FormFields& fields) {
  std::string form;
  for (const auto& [name, value] : fields) {
    if (value.empty()) continue;
    absl::StrAppend(&form, form.empty() ? "" : "&", name, "=", PercentEncode(value, false));
  }
  return form;
}

HttpRequest PostForm(std::string url, const FormFields& fields) {
  return {.method = "POST",
          .url = std::move(url),
          .headers = {{"Content-Type", "application/x-www-form-urlencoded"}},
          .body = EncodeForm(fields),
          .follow_redirects = false};
}

absl::StatusOr<HttpResponse> FetchMetadata(HttpRequest request, absl::Duration timeout, int tries) {
  request.probe = timeout;
  request.follow_redirects = false;
  for (int tried = 1;; ++tried) {
    absl::StatusOr<HttpResponse> response = Fetch(request);
    if (response.ok()) {
      const std::optional<std::string> fault = TransientAnswer(request, *response);
      if (!fault.has_value()) return response;
      response = absl::UnavailableError("the service answers " + *fault);
    }
    if (tried >= tries) return response;
    absl::SleepFor(absl::Milliseconds(50) * (1 << tried));
  }
}

std::string DescribeAnswer(const HttpResponse& response, std::string_view code) {
  // Keys and tokens have digits, or are all capitals.
  const bool plain =
      RE2::FullMatch(code, "[A-Za-z_.]{1,48}") && std::ranges::any_of(code, absl::ascii_islower);
  return absl::StrCat("HTTP ", response.status, plain ? ", " : "", plain ? code : "");
}

absl::Status IssuerRefused(std::string_view issuer, const HttpResponse& response,
                           std::string_view code) {
  std::string message = absl::StrCat(issuer, " refused (", DescribeAnswer(response, code), ")");
  if (response.status == 429 || response.status >= 500) return absl::UnavailableError(message);
  absl::Time theirs;
  if (absl::ParseTime("%a, %d %b %Y %H:%M:%S GMT", response.Header("date"), &theirs, nullptr) &&
      absl::AbsDuration(theirs - absl::Now()) > absl::Minutes(5)) {
    absl::StrAppend(&message, "; this machine's clock is ",
                    absl::ToInt64Minutes(absl::AbsDuration(theirs - absl::Now())),
                    " minutes from the server's, so set it right");
  }
  return absl::PermissionDeniedError(message);
}

absl::StatusOr<std::string> ReadTokenFile(const std::string& path) {
  absl::StatusOr<std::string> token = ReadSmallFile(path);
  if (!token.ok()) return Annotate(token.status(), "cannot read the token file " + Printable(path));
  absl::StripAsciiWhitespace(&*token);
  if (token->empty()) return Refusal("the token file ", Printable(path), " is empty");
  return token;
}

bool IsThere(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

bool FitsInHeader(std::string_view value) {
  return std::ranges::all_of(value, absl::ascii_isprint);
}

absl::StatusOr<absl::Time> ParseExpiry(const std::string& text) {
  absl::Time time;
  if (absl::ParseTime(absl::RFC3339_full, text, &time, nullptr)) return time;
  return Refusal("the answer has no valid time of expiry");
}

std::string FirmwareFact(std::string_view name) {
  return ReadTokenFile(absl::StrCat("/sys/class/dmi/id/", name)).value_or("");
}

absl::StatusOr<std::string> CheckEndpoint(std::string_view url, std::string_view setting) {
  if (!RE2::FullMatch(url, R"(https?://[^/?#@\s]+(/[^?#\s]*)?)")) {
    return Refusal(setting,
                   " must be an address like https://host:port, with no password or query");
  }
  while (url.ends_with('/')) url.remove_suffix(1);
  return std::string(url);
}

}  // namespace weightlift
