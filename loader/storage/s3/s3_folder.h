#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "loader/storage/writable_folder.h"

namespace weightlift {

// A prefix in a bucket. It has no links and no lock. A writer uploads parts side by side, in about
// `buffer_bytes` of memory, or what one part needs.
absl::StatusOr<std::unique_ptr<WritableFolder>> NewS3Folder(const std::string& address,
                                                            uint64_t buffer_bytes);

}  // namespace weightlift
