#include "loader/storage/gcs/google_credentials.h"

#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/json_tree.h"
#include "base/small_file.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/storage/cloud/issuers.h"
#include "loader/storage/cloud/jwt.h"

namespace weightlift {
namespace {

constexpr const char* kReadScope = "https://www.googleapis.com/auth/devstorage.read_only";
// Impersonation and federation accept no narrower scope.
constexpr const char* kCloudScope = "https://www.googleapis.com/auth/cloud-platform";

absl::Status Require(const JsonTree& file, std::initializer_list<std::string_view> fields) {
  for (const std::string_view field : fields) {
    if (file[field].text.empty()) return Refusal("it lacks the field ", field);
  }
  return absl::OkStatus();
}

std::string TokenUrl(const JsonTree& file) {
  return file["token_uri"].present() ? file["token_uri"].text
                                     : "https://oauth2.googleapis.com/token";
}

// A token service may give these with any status, as its error or as that error's description.
std::string TransientOauthCode(const HttpResponse& response) {
  const JsonTree json = ParseJsonTree(response.body).value_or(JsonTree());
  for (const char* code : {"internal_failure", "server_error", "temporarily_unavailable"}) {
    if (json["error"].text == code || json["error_description"].text == code) return code;
  }
  return "";
}

absl::StatusOr<HttpResponse> AskIssuer(HttpRequest request) {
  request.transient_code = TransientOauthCode;
  return Fetch(request);
}

// The token in an OAuth token response.
absl::StatusOr<GoogleToken> TokenIn(const absl::StatusOr<HttpResponse>& response) {
  WL_RETURN_IF_ERROR(response.status());
  const JsonTree json = ParseJsonTree(response->body).value_or(JsonTree());
  if (response->status != 200) {
    return IssuerRefused("the token service", *response, json["error"].text);
  }
  GoogleToken token = {.token = json["access_token"].text};
  int seconds = 0;
  if (!absl::SimpleAtoi(json["expires_in"].text, &seconds)) seconds = 3600;
  token.expires = absl::Now() + absl::Seconds(seconds);
  if (token.token.empty() || !FitsInHeader(token.token))
    return Refusal("the answer holds no token");
  return token;
}

absl::StatusOr<GoogleToken> OfServiceAccount(const JsonTree& file, const std::string& scope) {
  WL_RETURN_IF_ERROR(Require(file, {"client_email", "private_key"}));
  const int64_t now = absl::ToUnixSeconds(absl::Now());
  const std::string claims = absl::StrCat(
      R"({"iss":)", JsonString(file["client_email"].text), R"(,"scope":)", JsonString(scope),
      R"(,"aud":)", JsonString(TokenUrl(file)), R"(,"iat":)", now, R"(,"exp":)", now + 3600, "}");
  WL_ASSIGN_OR_RETURN(const std::string jwt,
                      SignJwt(claims, file["private_key"].text, file["private_key_id"].text));
  return TokenIn(AskIssuer(PostForm(
      TokenUrl(file),
      {{"grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"}, {"assertion", jwt}})));
}

absl::StatusOr<GoogleToken> OfUser(const JsonTree& file) {
  WL_RETURN_IF_ERROR(Require(file, {"client_id", "client_secret", "refresh_token"}));
  absl::StatusOr<GoogleToken> token =
      TokenIn(AskIssuer(PostForm(TokenUrl(file), {{"grant_type", "refresh_token"},
                                                  {"client_id", file["client_id"].text},
                                                  {"client_secret", file["client_secret"].text},
                                                  {"refresh_token", file["refresh_token"].text}})));
  if (!absl::IsPermissionDenied(token.status())) return token;
  return absl::PermissionDeniedError(
      absl::StrCat(token.status().message(), "; run `gcloud auth application-default login`"));
}

absl::StatusOr<std::string> SubjectToken(const JsonTree& source) {
  if (source["file"].text.empty()) {
    return Refusal("of the kinds of credential_source, only a file is supported");
  }
  WL_ASSIGN_OR_RETURN(std::string token, ReadTokenFile(source["file"].text));
  if (source["format"]["type"].text != "json") return token;
  const std::string& field = source["format"]["subject_token_field_name"].text;
  token = ParseJsonTree(token).value_or(JsonTree())[field].text;
  if (!token.empty()) return token;
  return Refusal(Printable(source["file"].text), " is not JSON with the field ", Quote(field));
}

absl::StatusOr<GoogleToken> OfExternalAccount(const JsonTree& file) {
  WL_RETURN_IF_ERROR(Require(file, {"audience", "subject_token_type", "token_url"}));
  WL_ASSIGN_OR_RETURN(const std::string subject, SubjectToken(file["credential_source"]));
  const std::string& project = file["workforce_pool_user_project"].text;
  const std::string& client = file["client_id"].text;
  HttpRequest request =
      PostForm(file["token_url"].text,
               {{"grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"},
                {"audience", file["audience"].text},
                {"scope", kCloudScope},
                {"requested_token_type", "urn:ietf:params:oauth:token-type:access_token"},
                {"subject_token_type", file["subject_token_type"].text},
                {"subject_token", subject},
                {"options", project.empty() || !client.empty()
                                ? ""
                                : absl::StrCat(R"({"userProject":)", JsonString(project), "}")}});
  if (!client.empty()) {
    request.headers.emplace_back(
        "Authorization", "Basic " + absl::Base64Escape(client + ":" + file["client_secret"].text));
  }
  return TokenIn(AskIssuer(std::move(request)));
}

absl::StatusOr<GoogleToken> Impersonate(const JsonTree& file, const GoogleToken& source,
                                        const std::string& scope) {
  const auto quoted = [](std::string* out, const JsonTree& item) { *out += JsonString(item.text); };
  WL_ASSIGN_OR_RETURN(
      const HttpResponse response,
      AskIssuer({.method = "POST",
                 .url = file["service_account_impersonation_url"].text,
                 .headers = {{"Authorization", "Bearer " + source.token},
                             {"Content-Type", "application/json"}},
                 .body = absl::StrCat(R"({"scope":[)", JsonString(scope), R"(],"delegates":[)",
                                      absl::StrJoin(file["delegates"].items, ",", quoted), "]}"),
                 .follow_redirects = false}));
  if (response.status != 200) return IssuerRefused("the impersonation service", response, "");
  const JsonTree json = ParseJsonTree(response.body).value_or(JsonTree());
  GoogleToken token = {.token = json["accessToken"].text};
  if (token.token.empty() || !FitsInHeader(token.token))
    return Refusal("the answer holds no token");
  WL_ASSIGN_OR_RETURN(token.expires, ParseExpiry(json["expireTime"].text));
  return token;
}

// The parser's bound on depth bounds the recursion.
absl::StatusOr<GoogleToken> TokenFor(const JsonTree& file, const std::string& scope) {
  const std::string& type = file["type"].text;
  if (file["universe_domain"].present() && file["universe_domain"].text != "googleapis.com") {
    return Refusal("a universe_domain other than googleapis.com is not supported");
  }
  if (type == "service_account") return OfServiceAccount(file, scope);
  if (type == "authorized_user") return OfUser(file);
  GoogleToken source;
  if (type == "external_account") {
    WL_ASSIGN_OR_RETURN(source, OfExternalAccount(file));
    if (file["service_account_impersonation_url"].text.empty()) return source;
  } else if (type == "impersonated_service_account") {
    WL_RETURN_IF_ERROR(Require(file, {"service_account_impersonation_url"}));
    WL_ASSIGN_OR_RETURN(source, TokenFor(file["source_credentials"], kCloudScope));
  } else {
    return Refusal("the type ", Quote(type),
                   " is not supported; use service_account, authorized_user, external_account or "
                   "impersonated_service_account");
  }
  return Impersonate(file, source, scope);
}

absl::StatusOr<GoogleToken> FromFile(const std::string& path) {
  // A common slip, which must not put the key into a message.
  if (path.find_first_of("{\n") != std::string::npos || path.size() > 512) {
    return Refusal("GOOGLE_APPLICATION_CREDENTIALS must be the path of a file, not its contents");
  }
  const auto read = [&]() -> absl::StatusOr<GoogleToken> {
    WL_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path));
    WL_ASSIGN_OR_RETURN(const JsonTree file, ParseJsonTree(text));
    WL_ASSIGN_OR_RETURN(GoogleToken token, TokenFor(file, kReadScope));
    token.origin = absl::StrCat("the ", file["type"].text, " credentials in ", Printable(path));
    token.quota_project = file["quota_project_id"].text;
    return token;
  };
  absl::StatusOr<GoogleToken> token = read();
  if (token.ok()) return token;
  return Annotate(token.status(), "cannot use the Google credentials in " + Printable(path));
}

absl::StatusOr<GoogleToken> FromMetadataServer(const std::string& url) {
  const absl::StatusOr<HttpResponse> response =
      FetchMetadata({.url = url + "/computeMetadata/v1/instance/service-accounts/default/token",
                     .headers = {{"Metadata-Flavor", "Google"}},
                     .transient_code = TransientOauthCode},
                    absl::Seconds(3), 3);
  if (!response.ok() || response->status == 404) {
    GoogleToken none;
    none.unanswered = !response.ok();
    none.remark = response.ok() ? "this machine has no service account"
                                : absl::StrCat("the metadata server gave no token: ",
                                               response.status().message());
    return none;
  }
  absl::StatusOr<GoogleToken> token = TokenIn(response);
  if (!token.ok()) return Annotate(token.status(), "cannot get a token from the metadata server");
  token->origin = "the credentials of this machine's service account";
  return token;
}

// An emulator gets only the credentials that a variable names.
bool IsEmulated(const Variables& variables) { return !variables["STORAGE_EMULATOR_HOST"].empty(); }

absl::StatusOr<GoogleToken> FromFirstSource(const Variables& variables) {
  if (const std::string path = variables["GOOGLE_APPLICATION_CREDENTIALS"]; !path.empty()) {
    return FromFile(path);
  }
  std::string folder = variables["CLOUDSDK_CONFIG"];
  if (folder.empty() && !IsEmulated(variables)) folder = variables.Expand("~/.config/gcloud");
  const std::string path = folder + "/application_default_credentials.json";
  if (!folder.empty() && IsThere(path)) return FromFile(path);
  const std::string url =
      GoogleMetadataUrl(variables, FirmwareFact("product_name").starts_with("Google"));
  return url.empty() ? GoogleToken() : FromMetadataServer(url);
}

}  // namespace

absl::StatusOr<GoogleToken> FindGoogleToken(const Variables& variables) {
  WL_ASSIGN_OR_RETURN(GoogleToken token, FromFirstSource(variables));
  if (const std::string project = variables["GOOGLE_CLOUD_QUOTA_PROJECT"]; !project.empty()) {
    token.quota_project = project;
  }
  if (!FitsInHeader(token.quota_project)) {
    return Refusal(Quote(token.quota_project), " cannot be the name of a quota project");
  }
  return token;
}

absl::StatusOr<std::string> GcsApiUrl(const Variables& variables) {
  for (const char* name : {"STORAGE_EMULATOR_HOST", "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE"}) {
    std::string url = variables[name];
    if (url.empty()) continue;
    if (IsEmulated(variables) && !absl::StrContains(url, "://")) url.insert(0, "http://");
    WL_ASSIGN_OR_RETURN(url, CheckEndpoint(url, name));
    return absl::StrCat(absl::StripSuffix(url, "/storage/v1"), "/storage/v1");
  }
  return "https://storage.googleapis.com/storage/v1";
}

std::string GoogleMetadataUrl(const Variables& variables, bool on_gce) {
  if (variables.IsTrue("NO_GCE_CHECK")) return "";
  const std::string host = variables.First({"GCE_METADATA_HOST", "GCE_METADATA_ROOT"});
  if (!host.empty()) return "http://" + host;
  return on_gce && !IsEmulated(variables) ? "http://169.254.169.254" : "";
}

}  // namespace weightlift
