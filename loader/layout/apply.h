// Lowers rules to a sharding.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "loader/layout/sharding.h"
#include "weightlift/v1/layout.pb.h"

namespace weightlift {

// `mesh` is as Mesh::Parse reads it; if it is empty, all `devices` lie along the one axis that the
// rules use. `dtype` is castable, and as in LoadSpec. INVALID_ARGUMENT names the rule and the
// tensor.
absl::StatusOr<Sharding> ApplyLayout(const Manifest& manifest, const v1::Layout& layout,
                                     std::string_view mesh, uint32_t devices,
                                     std::optional<DType> dtype = std::nullopt);

}  // namespace weightlift
