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

// The options of OpenVerified.
struct VerifyOptions {
  // Files that are not there stay null, in place of NOT_FOUND.
  bool may_lack = false;
  // This process has itself scanned the files: DATA_LOSS unless they still are those very files.
  bool scanned_here = false;
  // As in ScanOptions.
  std::function<void()> on_progress;
};

// Opens the manifest's files with the indexes `wanted`, under `checkpoint`, which is this worker's
// own path to it. The result has one entry per file of the manifest, null where not wanted.
//
// A file with the scanned identity is not read. Any other must have the same size and header hash,
// and is yet to be compared by its contents. Else it is FAILED_PRECONDITION, or DATA_LOSS for the
// scanned file in another version.
absl::StatusOr<std::vector<std::unique_ptr<File>>> OpenVerified(Storage& storage,
                                                                const std::string& checkpoint,
                                                                const Manifest& manifest,
                                                                std::span<const uint32_t> wanted,
                                                                const VerifyOptions& options = {});

inline bool HasScannedIdentity(const File& file, const StoredFile& stored) {
  return !stored.identity.empty() && file.identity() == stored.identity;
}

// Refuses a file at an address whose server would not show it if the file were replaced.
absl::Status CheckVersioned(const File& file);

}  // namespace weightlift
