// The token of `hf auth login`, which expires if it came from a browser.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "loader/storage/hub/settings.h"

namespace weightlift {

// The token in the settings' variable or file, or empty. A login's that has expired is renewed and
// stored, under huggingface_hub's lock. If the Hub refuses that, it stays as it is.
absl::StatusOr<std::string> CurrentHubToken(const HubSettings& settings);

}  // namespace weightlift
