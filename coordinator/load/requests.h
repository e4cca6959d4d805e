// Validation of requests that does not depend on the state of the cluster.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "weightlift/internal/control.pb.h"
#include "weightlift/v1/load.pb.h"

namespace weightlift {

// Checks the names of models, workers and requests. `what` is for the message.
absl::Status CheckName(std::string_view what, std::string_view name);

// The last part of the path, made fit to be a model's name.
std::string DefaultName(const std::string& checkpoint);

// ALREADY_EXISTS if the request's name is a default, and `holder` has it for another checkpoint.
// `fingerprint` is from the request's scan, or empty before that.
absl::Status CheckMayTakeName(const v1::LoadRequest& request, std::string_view fingerprint,
                              const internal::LoadRecord& holder);

// Checks all but the name, which a dry run lacks.
absl::Status CheckRequest(const v1::LoadRequest& request);

// How long the load waits for a worker that is missing.
absl::Duration WaitOf(const v1::LoadRequest& request);

// Whether two requests ask for the same thing, whoever asks and however long they would wait.
bool IsSameLoad(v1::LoadRequest a, v1::LoadRequest b);

}  // namespace weightlift
