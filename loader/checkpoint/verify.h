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

struct VerifyOptions {
  // Files that are not there stay null, in place of NOT_FOUND.
  bool may_lack = false;
  // As in ScanOptions.
  std::function<void()> on_progress;
};

// Opens the manifest's files with the indexes `wanted`, under `checkpoint`, which is this worker's
// own path to it. The result has one entry per file of the manifest, null where not wanted.
//
// A file with the scanned identity is not read. Any other must have the same size and header hash,
// else FAILED_PRECONDITION, and is yet to be compared by its sample.
absl::StatusOr<std::vector<std::unique_ptr<File>>> OpenVerified(Storage& storage,
                                                                const std::string& checkpoint,
                                                                const Manifest& manifest,
                                                                std::span<const uint32_t> wanted,
                                                                const VerifyOptions& options = {});

inline bool HasScannedIdentity(const File& file, const StoredFile& stored) {
  return !stored.identity.empty() && file.identity() == stored.identity;
}

// For a process that has itself scanned the file: DATA_LOSS unless it still is that one.
absl::Status CheckStillScanned(const File& file, const StoredFile& stored);

// The hash of a sample of each of the `wanted` files, in that order: see sample.h. `files` is by
// index in the manifest, and has those.
absl::StatusOr<std::vector<uint64_t>> HashSamples(const Manifest& manifest,
                                                  std::span<const std::unique_ptr<File>> files,
                                                  std::span<const uint32_t> wanted,
                                                  const std::function<void()>& on_progress);

}  // namespace weightlift
