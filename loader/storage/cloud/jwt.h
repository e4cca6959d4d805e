#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace weightlift {

// A JSON Web Token, signed with RS256. `claims` is a JSON object, `key` is in PEM, and `key_id` may
// be empty.
absl::StatusOr<std::string> SignJwt(std::string_view claims, std::string_view key,
                                    std::string_view key_id);

}  // namespace weightlift
