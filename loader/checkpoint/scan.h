// From a path to a manifest: finds the checkpoint's files and reads their headers.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "loader/storage/storage.h"

namespace weightlift {

struct ScanOptions {
  // Such as "fp16", for NAME.fp16.safetensors. Empty for the plain weights.
  std::string variant;
  bool allow_trailing_bytes = false;
  // Whether to fill StoredFile::sample_hash. Without it nothing but headers is read.
  bool sample = false;
  // If set, called from any thread whenever a read has finished, as a sign of life.
  std::function<void()> on_progress;
};

struct Scan {
  Manifest manifest;
  std::vector<std::string> warnings;
};

// `checkpoint` is a safetensors file, an index, or a folder that holds either. A bad checkpoint is
// a refusal (see status.h) whose message names the file, the cause and the cure.
absl::StatusOr<Scan> ScanCheckpoint(Storage& storage, const std::string& checkpoint,
                                    const ScanOptions& options);

}  // namespace weightlift
