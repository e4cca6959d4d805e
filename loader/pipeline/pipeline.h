// Carries out a host's plan: one pass over its files, onto its devices.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <stop_token>

#include "absl/status/statusor.h"
#include "base/fallbacks.h"
#include "loader/pipeline/block_reader.h"
#include "loader/pipeline/file_checks.h"
#include "loader/pipeline/progress.h"
#include "loader/pipeline/weights.h"
#include "loader/storage/storage.h"

namespace weightlift {

// What a pass over the files has done.
struct PassCounts {
  ReadCounts reads;
  // How many of the bytes read went straight to their final place.
  uint64_t in_place = 0;
  // Some of the targets in which a cast made a finite value infinite, if it did in any.
  std::set<uint32_t> overflowed;
};

// The activity of starting copies to this kind of device. For host memory that is all of the work.
inline const Activity& CopyActivity(DeviceKind kind) {
  return kind == DeviceKind::kCpu ? kHostCopyActivity : kDeviceCopyActivity;
}

// The arguments of RunPipeline.
struct PipelineArgs {
  Storage& storage;
  // The checkpoint's files, by their index in the manifest. Those that the plan reads are open.
  std::span<const std::unique_ptr<File>> files;
  const Weights& weights;
  Progress& progress;
  Fallbacks& fallbacks;
  std::stop_token stop;
  // If set, gets the first error at once. The return waits for the reads in flight, which may hang.
  std::function<void(const absl::Status&)> on_error;
  // No direct reads, so that other processes that want the same bytes find them in the page cache.
  bool through_cache = false;
  // If set, it has begun, and its passes are offered their files' blocks.
  const FileChecks* checks = nullptr;

  OrderedPass* PassOf(const Block& block) const {
    return checks == nullptr ? nullptr : checks->PassOf(block.file);
  }
};

// OK only if every byte is on its device, no file changed meanwhile, and the plan accepts any
// overflow. Else the first error, or CANCELLED, and the weights are undefined. Either way nothing
// is in flight on return.
absl::StatusOr<PassCounts> RunPipeline(const PipelineArgs& args);

}  // namespace weightlift
