#include "loader/storage/s3/aws_sso.h"

#include <map>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/json_tree.h"
#include "base/small_file.h"
#include "base/status.h"
#include "loader/cache/cache_writer.h"
#include "loader/cache/hasher.h"
#include "loader/checkpoint/messages.h"
#include "loader/storage/cloud/issuers.h"
#include "loader/storage/s3/aws_errors.h"

namespace weightlift {
namespace {

constexpr absl::Duration kRenewAhead = absl::Minutes(5);
constexpr std::string_view kSignIn = "; run `aws sso login`";

// A JSON object of strings, as a token's file is.
using Strings = std::map<std::string, std::string>;

std::string ToJson(const Strings& strings) {
  const auto quoted = [](std::string* out, const std::string& text) { *out += JsonString(text); };
  return "{" + absl::StrJoin(strings, ", ", absl::PairFormatter(quoted, ": ", quoted)) + "}";
}

absl::Time ExpiryOf(Strings& token) {
  return ParseExpiry(token["expiresAt"]).value_or(absl::InfinitePast());
}

// One sign-in: its token's file, and the two services of its region.
class SsoSession {
 public:
  SsoSession(const AwsSettings& settings, std::string region, std::string path)
      : settings_(settings), region_(std::move(region)), path_(std::move(path)) {}

  absl::StatusOr<std::string> AccessToken() const {
    const absl::StatusOr<JsonTree> file = ParseJsonTree(ReadSmallFile(path_).value_or(""));
    if (!file.ok()) return Refusal("there is no token in ", Printable(path_), kSignIn);
    Strings token;
    for (const JsonTree& item : file->items) token[item.key] = item.text;
    if (ExpiryOf(token) < absl::Now() + kRenewAhead && token.contains("refreshToken")) {
      const absl::Status renewed = Renew(token);
      if (ExpiryOf(token) < absl::Now()) WL_RETURN_IF_ERROR(renewed);
    }
    if (ExpiryOf(token) < absl::Now() || !FitsInHeader(token["accessToken"])) {
      return Refusal("its sign-in has expired", kSignIn);
    }
    return token["accessToken"];
  }

  // `request` has only the path and the query as its URL.
  absl::StatusOr<JsonTree> Call(std::string_view service, std::string_view host,
                                HttpRequest request) const {
    WL_ASSIGN_OR_RETURN(const std::string url, settings_.ServiceUrl(service, host, region_));
    request.url = url + request.url;
    request.follow_redirects = false;
    request.ca_file = settings_.ca_file();
    request.transient_code = TransientAwsCode;
    WL_ASSIGN_OR_RETURN(const HttpResponse response, Fetch(request));
    JsonTree json = ParseJsonTree(response.body).value_or(JsonTree());
    if (response.status == 200) return json;
    const absl::Status refused = IssuerRefused("SSO", response, json["error"].text);
    return absl::Status(refused.code(), absl::StrCat(refused.message(), kSignIn));
  }

 private:
  absl::Status Renew(Strings& token) const {
    const Strings grant = {{"grantType", "refresh_token"},
                           {"clientId", token["clientId"]},
                           {"clientSecret", token["clientSecret"]},
                           {"refreshToken", token["refreshToken"]}};
    WL_ASSIGN_OR_RETURN(const JsonTree answer,
                        Call("sso_oidc", "oidc",
                             {.method = "POST",
                              .url = "/token",
                              .headers = {{"Content-Type", "application/json"}},
                              .body = ToJson(grant)}));
    int seconds = 0;
    if (!absl::SimpleAtoi(answer["expiresIn"].text, &seconds) || !answer["accessToken"].present()) {
      return absl::UnavailableError("the answer holds no token");
    }
    for (const char* name : {"accessToken", "refreshToken"}) {
      if (answer[name].present()) token[name] = answer[name].text;
    }
    token["expiresAt"] = absl::FormatTime(
        "%Y-%m-%dT%H:%M:%SZ", absl::Now() + absl::Seconds(seconds), absl::UTCTimeZone());
    // The folder may be mounted read-only, and the new token serves this process all the same.
    WriteAtomically(path_, ToJson(token), 0600).IgnoreError();
    return absl::OkStatus();
  }

  const AwsSettings& settings_;
  const std::string region_;
  const std::string path_;
};

}  // namespace

absl::StatusOr<AwsKeys> KeysFromSso(const AwsSettings& settings, const AwsProfile& profile) {
  const std::string name = profile["sso_session"];
  WL_ASSIGN_OR_RETURN(const AwsProfile sign_in, name.empty() ? profile : settings.SsoSession(name));
  if (!IsRegionName(sign_in["sso_region"]) || profile["sso_account_id"].empty() ||
      profile["sso_role_name"].empty()) {
    return Refusal(
        "it needs sso_region, sso_account_id and sso_role_name; run `aws configure sso`");
  }
  Hasher hasher(HashAlgorithm::kSha1);
  const std::string key = name.empty() ? profile["sso_start_url"] : name;
  hasher.Add(std::as_bytes(std::span(key)));
  WL_ASSIGN_OR_RETURN(const PublishedHash hash, hasher.FinishAsHex());
  const SsoSession session(settings, sign_in["sso_region"],
                           settings.variables().Expand("~/.aws/sso/cache/" + hash.hex + ".json"));
  WL_ASSIGN_OR_RETURN(const std::string token, session.AccessToken());
  const std::string query = EncodeForm(
      {{"account_id", profile["sso_account_id"]}, {"role_name", profile["sso_role_name"]}});
  WL_ASSIGN_OR_RETURN(const JsonTree answer,
                      session.Call("sso", "portal.sso",
                                   {.url = "/federation/credentials?" + query,
                                    .headers = {{"x-amz-sso_bearer_token", token}}}));
  const JsonTree& found = answer["roleCredentials"];
  AwsKeys keys = {.key_id = found["accessKeyId"].text,
                  .secret = found["secretAccessKey"].text,
                  .session_token = found["sessionToken"].text};
  int64_t milliseconds = 0;
  if (!absl::SimpleAtoi(found["expiration"].text, &milliseconds)) {
    return absl::UnavailableError("the answer holds no keys");
  }
  keys.expires = absl::FromUnixMillis(milliseconds);
  return keys;
}

}  // namespace weightlift
