// Tells apart copies of a file whose headers are the same, as those of two fine-tunes are.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <stop_token>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/storage/storage.h"

namespace weightlift {

// The hash of every byte of each file. A file is read only if no hash is remembered for its
// identity: see hash_cache.h. `on_progress` is as in ScanOptions.
absl::StatusOr<std::vector<uint64_t>> HashContents(std::span<const File* const> files,
                                                   const std::stop_token& stop,
                                                   const std::function<void()>& on_progress);

}  // namespace weightlift
