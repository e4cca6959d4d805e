// Makes sure that the files a worker is about to read are the ones that were scanned.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "loader/storage/storage.h"

namespace weightlift {

// Opens the manifest's files with the indexes `wanted`, under `checkpoint`, which is this worker's
// own path to it. The result has one entry per file of the manifest, null where not wanted.
//
// A file with the scanned identity is not read. Any other must have the same size, header hash and,
// if there is one, sample hash; else FAILED_PRECONDITION. `on_progress` is as in ScanOptions.
absl::StatusOr<std::vector<std::unique_ptr<File>>> OpenVerified(
    Storage& storage, const std::string& checkpoint, const Manifest& manifest,
    std::span<const uint32_t> wanted, const std::function<void()>& on_progress = nullptr);

}  // namespace weightlift
