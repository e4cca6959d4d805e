// Keys from IAM Identity Center, by the token that `aws sso login` has left.
#pragma once

#include "absl/status/statusor.h"
#include "loader/storage/s3/aws_issuers.h"

namespace weightlift {

// Renews the token if it is about to expire and can be renewed, and stores the new one where AWS's
// tools find it. Does not set Credential::origin.
absl::StatusOr<AwsKeys> KeysFromSso(const AwsSettings& settings, const AwsProfile& profile);

}  // namespace weightlift
