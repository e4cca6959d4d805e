// Helpers for absl::Status.
//
// Codes decide the exit status. Whatever the user can put right before trying again is a refusal:
// INVALID_ARGUMENT, NOT_FOUND, ALREADY_EXISTS, PERMISSION_DENIED, UNAUTHENTICATED,
// FAILED_PRECONDITION, RESOURCE_EXHAUSTED or UNIMPLEMENTED. Any other code is a failure on the way.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace weightlift {

bool IsRefusal(const absl::Status& status);

// The same error, as "context: message". OK stays OK, and an empty context adds nothing.
absl::Status Annotate(const absl::Status& status, std::string_view context);

// "No such file or directory", for an errno.
std::string ErrnoText(int error);

}  // namespace weightlift

#define WL_RETURN_IF_ERROR(expression)                                            \
  do {                                                                            \
    if (absl::Status wl_status = (expression); !wl_status.ok()) return wl_status; \
  } while (false)

#define WL_CONCAT_INNER(a, b) a##b
#define WL_CONCAT(a, b) WL_CONCAT_INNER(a, b)

// WL_ASSIGN_OR_RETURN(auto file, storage.Open(path));
#define WL_ASSIGN_OR_RETURN(target, expression) \
  WL_ASSIGN_OR_RETURN_INNER(WL_CONCAT(wl_result_, __LINE__), target, expression)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define WL_ASSIGN_OR_RETURN_INNER(result, target, expression) \
  auto result = (expression);                                 \
  if (!result.ok()) return std::move(result).status();        \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
