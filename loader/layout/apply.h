// Lowers rules to a sharding.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "loader/layout/casting.h"
#include "loader/layout/sharding.h"
#include "weightlift/v1/layout.pb.h"

namespace weightlift {

// `mesh` is as Mesh::Parse reads it; if it is empty, all `devices` lie along the one axis that the
// rules use. INVALID_ARGUMENT names the tensor and the rule or, for rules that the user has not
// written, the layout `preset`.
absl::StatusOr<Sharding> ApplyLayout(const Manifest& manifest, const v1::Layout& layout,
                                     std::string_view mesh, uint32_t devices,
                                     const CastOptions& cast = {}, std::string_view preset = "");

}  // namespace weightlift
