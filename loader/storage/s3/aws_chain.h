#pragma once

#include "absl/status/statusor.h"
#include "loader/storage/s3/aws_issuers.h"
#include "loader/storage/s3/aws_settings.h"

namespace weightlift {

// Keys from the first source that is set up, in the order of docs/credentials.md. If that one
// fails, no other is tried. Anonymous if there is none.
absl::StatusOr<AwsKeys> FindAwsKeys(const AwsSettings& settings);

}  // namespace weightlift
