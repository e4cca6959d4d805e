#pragma once

#include <system_error>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace weightlift {

// The status for an exception that starting a thread has thrown.
inline absl::Status NoThread(const std::system_error& error) {
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot start a thread: ", error.code().message(),
                   "; raise the limit on processes or on memory"));
}

}  // namespace weightlift
