#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "loader/storage/http/variables.h"

namespace weightlift {

// What a shell command prints, if it succeeds within `timeout`. What it writes to stderr is
// dropped, and errors do not repeat the command: either may hold secrets.
absl::StatusOr<std::string> ProgramOutput(std::string command, const Variables& variables,
                                          absl::Duration timeout);

}  // namespace weightlift
