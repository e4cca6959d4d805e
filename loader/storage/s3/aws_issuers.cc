#include "loader/storage/s3/aws_issuers.h"

#include <pugixml.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/json_tree.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/storage/cloud/issuers.h"
#include "loader/storage/cloud/program_output.h"
#include "loader/storage/s3/aws_errors.h"

namespace weightlift {
namespace {

constexpr absl::Duration kNearbyTimeout = absl::Seconds(2);
// For a service of this machine without whose keys the load fails. The pauses add up to 6 s.
constexpr int kPatientTries = 7;

absl::StatusOr<AwsKeys> Issued(AwsKeys keys, const std::string& expiry) {
  if (keys.key_id.empty() || keys.secret.empty()) return Refusal("the answer holds no keys");
  if (!expiry.empty()) {
    WL_ASSIGN_OR_RETURN(keys.expires, ParseExpiry(expiry));
  }
  return keys;
}

absl::StatusOr<AwsKeys> KeysInJson(const JsonTree& json, std::string_view token) {
  return Issued({.key_id = json["AccessKeyId"].text,
                 .secret = json["SecretAccessKey"].text,
                 .session_token = json[token].text},
                json["Expiration"].text);
}

absl::StatusOr<AwsKeys> KeysInResponse(const HttpResponse& response) {
  const JsonTree json = ParseJsonTree(response.body).value_or(JsonTree());
  if (response.status != 200) return IssuerRefused("the service", response, json["Code"].text);
  if (!json.present()) return absl::UnavailableError("the answer is not JSON");
  return KeysInJson(json, "Token");
}

absl::StatusOr<AwsKeys> CallSts(const AwsSettings& settings, const std::string& action,
                                const AwsRole& role, const AwsKeys& signer,
                                const std::string& web_token) {
  WL_ASSIGN_OR_RETURN(std::string url, settings.StsUrl());
  HttpRequest request =
      PostForm(std::move(url),
               {{"Action", action},
                {"Version", "2011-06-15"},
                {"RoleArn", role.arn},
                {"RoleSessionName", role.session_name.empty() ? "weightlift" : role.session_name},
                {"ExternalId", role.external_id},
                {"DurationSeconds", role.seconds},
                {"WebIdentityToken", web_token}});
  request.ca_file = settings.ca_file();
  request.transient_code = TransientAwsCode;
  signer.Sign(request, settings.region().empty() ? "us-east-1" : settings.region(), "sts");
  WL_ASSIGN_OR_RETURN(const HttpResponse response, Fetch(request));
  pugi::xml_document xml;
  xml.load_buffer(response.body.data(), response.body.size());
  const pugi::xml_node root = xml.document_element();
  if (response.status != 200) {
    return IssuerRefused("STS", response, root.child("Error").child_value("Code"));
  }
  const pugi::xml_node found = root.child((action + "Result").c_str()).child("Credentials");
  return Issued({.key_id = found.child_value("AccessKeyId"),
                 .secret = found.child_value("SecretAccessKey"),
                 .session_token = found.child_value("SessionToken")},
                found.child_value("Expiration"));
}

}  // namespace

void AwsKeys::Sign(HttpRequest& request, const std::string& region,
                   const std::string& service) const {
  if (key_id.empty()) return;
  request.signing = {.key_id = key_id, .secret = secret, .region = region, .service = service};
  if (!session_token.empty()) request.headers.emplace_back("x-amz-security-token", session_token);
}

absl::StatusOr<AwsKeys> AssumeRole(const AwsSettings& settings, const AwsRole& role,
                                   const AwsKeys& source) {
  return CallSts(settings, "AssumeRole", role, source, "");
}

absl::StatusOr<AwsKeys> AssumeRoleWithWebIdentity(const AwsSettings& settings, const AwsRole& role,
                                                  const std::string& token_file) {
  WL_ASSIGN_OR_RETURN(const std::string token,
                      ReadTokenFile(settings.variables().Expand(token_file)));
  return CallSts(settings, "AssumeRoleWithWebIdentity", role, {}, token);
}

absl::StatusOr<AwsKeys> KeysFromProcess(const Variables& variables, const std::string& command) {
  WL_ASSIGN_OR_RETURN(const std::string output,
                      ProgramOutput(command, variables, absl::Minutes(1)));
  const JsonTree json = ParseJsonTree(output).value_or(JsonTree());
  if (json["Version"].text != "1") return Refusal("it did not print JSON with \"Version\": 1");
  return KeysInJson(json, "SessionToken");
}

absl::StatusOr<AwsKeys> KeysFromContainer(const Variables& variables, const std::string& url) {
  std::string token = variables["AWS_CONTAINER_AUTHORIZATION_TOKEN"];
  if (const std::string path = variables["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"]; !path.empty()) {
    WL_ASSIGN_OR_RETURN(token, ReadTokenFile(path));
  }
  if (!FitsInHeader(token)) return Refusal("its authorization token has control characters");
  HttpRequest request = {.url = url, .transient_code = TransientAwsCode};
  if (!token.empty()) request.headers = {{"Authorization", token}};
  WL_ASSIGN_OR_RETURN(const HttpResponse response,
                      FetchMetadata(std::move(request), absl::Seconds(5), kPatientTries));
  return KeysInResponse(response);
}

absl::StatusOr<AwsKeys> KeysFromInstance(const std::string& url, bool needed) {
  const absl::StatusOr<HttpResponse> session =
      FetchMetadata({.method = "PUT",
                     .url = url + "/latest/api/token",
                     .headers = {{"X-aws-ec2-metadata-token-ttl-seconds", "300"}}},
                    absl::Seconds(1), needed ? kPatientTries : 2);
  if (!session.ok()) {
    return absl::UnavailableError(absl::StrCat("no IMDSv2 token: ", session.status().message(),
                                               "; a container needs a hop limit of 2"));
  }
  if (session->status != 200 || !FitsInHeader(session->body)) {
    return absl::NotFoundError(absl::StrCat("the instance metadata service gives no IMDSv2 token: ",
                                            DescribeAnswer(*session, "")));
  }
  const int tries = needed ? kPatientTries : 3;
  HttpRequest request = {.url = url + "/latest/meta-data/iam/security-credentials/",
                         .headers = {{"X-aws-ec2-metadata-token", session->body}}};
  WL_ASSIGN_OR_RETURN(const HttpResponse roles, FetchMetadata(request, kNearbyTimeout, tries));
  if (roles.status == 404) return absl::NotFoundError("this EC2 instance has no role");
  if (roles.status != 200) return IssuerRefused("the service", roles, "");
  const std::string role = roles.body.substr(0, roles.body.find('\n'));
  request.url += PercentEncode(absl::StripAsciiWhitespace(role), false);
  WL_ASSIGN_OR_RETURN(const HttpResponse response, FetchMetadata(request, kNearbyTimeout, tries));
  return KeysInResponse(response);
}

}  // namespace weightlift
