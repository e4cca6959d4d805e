// From flags to what the engine takes.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/flags.h"
#include "loader/device/device_spec.h"
#include "weightlift/v1/load.pb.h"

namespace weightlift {

// Reads the layout file, if there is one. With a coordinator, a path is made absolute.
absl::StatusOr<v1::LoadSpec> SpecFrom(const Flags& flags);

// --name, or else the last part of the checkpoint's path.
absl::StatusOr<std::string> NameFrom(const Flags& flags);

// With `aloud`, says which devices it chose where the flags name none.
absl::StatusOr<DeviceSpec> DevicesFrom(const Flags& flags, bool aloud);

}  // namespace weightlift
