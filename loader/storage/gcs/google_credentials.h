// Google's application default credentials, and where Cloud Storage is.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "loader/storage/cloud/renewing.h"
#include "loader/storage/http/variables.h"

namespace weightlift {

// An OAuth access token for Google Cloud.
struct GoogleToken : Credential {
  std::string token;
  // The project to bill, or empty.
  std::string quota_project;
};

// A token from the first source that is set up, in the order of docs/credentials.md. If that one
// fails, no other is tried. Anonymous if there is none.
absl::StatusOr<GoogleToken> FindGoogleToken(const Variables& variables);

// The functions below make no request.

// The root of the JSON API, with no final slash.
absl::StatusOr<std::string> GcsApiUrl(const Variables& variables);

// The metadata server's URL. Empty if it is turned off, or if nothing names it and this is no
// Compute Engine machine.
std::string GoogleMetadataUrl(const Variables& variables, bool on_gce);

}  // namespace weightlift
