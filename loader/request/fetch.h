// Goes through a checkpoint's files whole: for `weightlift fetch` and `weightlift verify`.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "loader/storage/storage.h"
#include "weightlift/v1/load.pb.h"

namespace weightlift {

// What a caller is told meanwhile. Both are called from any thread, one call at a time.
struct FileProgress {
  std::function<void(uint64_t done_bytes, uint64_t total_bytes)> on_bytes;
  // Another process is fetching this file, and is waited for.
  std::function<void(const std::string& name)> on_wait;
};

// In both, `spec` counts as for Inspect.

// Puts the weights into the local cache, and from the Hub also the configs and tokenizers beside
// them. It goes on from what an earlier call has left.
absl::StatusOr<v1::FileReport> FetchCheckpoint(Storage& storage, const std::string& checkpoint,
                                               const v1::LoadSpec& spec,
                                               const FileProgress& progress);

// For a load that caches its weights: fetches those other files. A revision that the cache knows
// goes on leading to its commit there, since the weights of this one may never come.
absl::Status FetchCompanions(Storage& storage, const std::string& named,
                             const std::string& resolved);

// Reads every weight file that has a published hash, whatever is remembered of it. One that does
// not match is an entry of the report, and no error.
absl::StatusOr<v1::FileReport> VerifyCheckpoint(Storage& storage, const std::string& checkpoint,
                                                const v1::LoadSpec& spec,
                                                const FileProgress& progress);

}  // namespace weightlift
