// Spares a process decoding a manifest that it has encoded itself. In a job, the worker that scans
// and the coordinator are in one process.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"

namespace weightlift {

// A manifest with its encoding, known to the whole process while this lives.
class OfferedManifest {
 public:
  explicit OfferedManifest(std::shared_ptr<const Manifest> manifest);
  OfferedManifest(const OfferedManifest&) = delete;
  OfferedManifest& operator=(const OfferedManifest&) = delete;
  ~OfferedManifest();

  const std::shared_ptr<const Manifest>& manifest() const { return manifest_; }
  const std::string& encoded() const { return encoded_; }

 private:
  const std::shared_ptr<const Manifest> manifest_;
  const std::string encoded_;
};

// The offered manifest that has this encoding, in either form, or else as DecodeManifest.
// Thread-safe.
absl::StatusOr<std::shared_ptr<const Manifest>> SharedManifest(std::string_view encoded);

}  // namespace weightlift
