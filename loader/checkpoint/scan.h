// From a path to a manifest: finds the checkpoint's files and reads their headers.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "loader/storage/storage.h"

namespace weightlift {

// Which files a scan looks for, what it lets pass, and what it keeps.
struct ScanOptions {
  // The variant, such as "fp16" for NAME.fp16.safetensors. Empty for the plain weights.
  std::string variant;
  // These three are as in v1::LoadSpec.
  bool allow_trailing_bytes = false;
  bool allow_unversioned = false;
  std::optional<uint32_t> files;
  // The caller can tell by itself whether tensors are missing or short, and takes on Scan::doubt.
  bool accept_doubt = false;
  // Whether to fill Scan::metadata, which can take megabytes for each file of a torch save.
  bool keep_metadata = false;
  // If set, called from any thread whenever a read has finished, as a sign of life.
  std::function<void()> on_progress;
};

// What a checkpoint's headers say, and what was seen of its files while they were read.
struct Scan {
  Manifest manifest;
  std::vector<std::string> warnings;
  // Whether any file is on shared storage, and if so, the share of those files that is cached here.
  bool shared = false;
  double cached = 0;
  // A hash that is equal for scans that found the same tensors in files with the same paths and
  // stamps. Empty if a file has no stamp.
  std::string fingerprint;
  // What was scanned, after Storage::ResolveVersion. All that follows must use this.
  std::string checkpoint;
  // The refusal that is due unless the caller proves the checkpoint whole, or OK.
  absl::Status doubt;
  // The __metadata__ of each of the manifest's files, with `keep_metadata`. Else empty.
  std::vector<std::map<std::string, std::string>> metadata;
};

// `named` is a safetensors file, an index, or a folder that holds either. Nothing but headers is
// read. A bad checkpoint is a refusal (see status.h) whose message names the file, the cause and
// the cure.
absl::StatusOr<Scan> ScanCheckpoint(Storage& storage, const std::string& named,
                                    const ScanOptions& options);

}  // namespace weightlift
