// The services and programs that give out AWS keys. Errors say only what went wrong with them.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "loader/storage/cloud/renewing.h"
#include "loader/storage/http/http.h"
#include "loader/storage/s3/aws_settings.h"

namespace weightlift {

// An AWS access key, with its session token if it is temporary.
struct AwsKeys : Credential {
  std::string key_id;
  std::string secret;
  std::string session_token;

  bool SameAs(const AwsKeys& other) const {
    return key_id == other.key_id && secret == other.secret && session_token == other.session_token;
  }

  // Leaves `request` unsigned if there are no keys.
  void Sign(HttpRequest& request, const std::string& region, const std::string& service) const;
};

// An IAM role to assume through STS, and the options of its session.
struct AwsRole {
  std::string arn;
  // These may be empty.
  std::string session_name;
  std::string external_id;
  std::string seconds;
};

// None of these sets Credential::origin.
absl::StatusOr<AwsKeys> AssumeRole(const AwsSettings& settings, const AwsRole& role,
                                   const AwsKeys& source);
absl::StatusOr<AwsKeys> AssumeRoleWithWebIdentity(const AwsSettings& settings, const AwsRole& role,
                                                  const std::string& token_file);
absl::StatusOr<AwsKeys> KeysFromProcess(const Variables& variables, const std::string& command);
absl::StatusOr<AwsKeys> KeysFromContainer(const Variables& variables, const std::string& url);
// By IMDSv2. NOT_FOUND if the service is turned off or the machine has no role, and UNAVAILABLE if
// it is silent or busy. Unless the keys are `needed`, it soon gives up: the data may be public.
absl::StatusOr<AwsKeys> KeysFromInstance(const std::string& url, bool needed);

}  // namespace weightlift
