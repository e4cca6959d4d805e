#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/job.h"

namespace weightlift {

// One version of a checkpoint, whose headers some process has read, and the tensors to load of it.
// Every job that starts from it gets that version, or fails.
class Checkpoint {
 public:
  // `spec` has no checkpoint and no layout. It holds for every load of the result.
  // `accept_doubt` is as in ScanOptions.
  static absl::StatusOr<Checkpoint> Read(const std::string& path, v1::LoadSpec spec,
                                         bool accept_doubt);

  // One that has no headers, at the source's own path.
  static Checkpoint Of(Source source, Manifest manifest, bool allow_overflow);

  // As Read, from what another rank's Share has given, with no read.
  static absl::StatusOr<Checkpoint> Receive(const std::string& path, v1::LoadSpec spec,
                                            const std::string& shared);
  std::string Share() const;

  // Only these of the manifest's tensors, which are in rising order.
  absl::StatusOr<Checkpoint> Select(std::vector<uint32_t> tensors) const;

  // Of the tensors to load, in file order.
  size_t size() const {
    return selection_.has_value() ? selection_->size() : manifest().tensors().size();
  }
  uint32_t IndexOf(size_t tensor) const {
    return selection_.has_value() ? (*selection_)[tensor] : tensor;
  }
  const StoredTensor& Stored(size_t tensor) const { return manifest().tensors()[IndexOf(tensor)]; }
  DType TypeOf(size_t tensor) const {
    return cast_types_.empty() ? Stored(tensor).dtype : cast_types_[IndexOf(tensor)];
  }

  bool remote() const { return std::ranges::any_of(manifest().files(), &StoredFile::remote); }
  const auto& warnings() const { return scanned_->message.warnings(); }
  // The refusal that is due unless the caller proves the checkpoint whole, or "".
  const std::string& doubt() const { return doubt_; }

  // A job that loads it into memory of this kind. The caller adds the destination.
  Job NewJob(internal::LoadRecord::Memory memory, std::optional<uint64_t> staging_bytes) const;

 private:
  Checkpoint() = default;
  Checkpoint(const std::string& path, v1::LoadSpec spec);

  const Manifest& manifest() const { return *scanned_->offered.manifest(); }

  Source source_;
  v1::LoadSpec spec_;
  std::shared_ptr<const ScannedCheckpoint> scanned_;
  std::string doubt_;
  std::optional<std::vector<uint32_t>> selection_;
  std::vector<DType> cast_types_;  // By index in the manifest. Empty if the spec has no dtype.
};

// The report as `weightlift load --json` prints it.
std::string ReportJson(v1::Report report);

}  // namespace weightlift
