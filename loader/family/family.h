// The layout "tp": the rules for a checkpoint's model family.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "loader/storage/storage.h"
#include "weightlift/v1/layout.pb.h"

namespace weightlift {

// Reads the config.json beside `checkpoint`, of which `manifest` is the scan. The rules hold for
// any mesh, and each applies to some tensor. INVALID_ARGUMENT, with a pointer to rule files, where
// they might not be right: no config, an unknown family or quantisation, or other tensors than
// expected.
absl::StatusOr<v1::Layout> FamilyLayout(Storage& storage, const std::string& checkpoint,
                                        const Manifest& manifest);

}  // namespace weightlift
