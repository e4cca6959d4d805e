// A publisher's versions as checkpoints, for any ordinary job.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "weightlift/internal/update.pb.h"
#include "worker/load/source.h"

namespace weightlift {

// One version, and where its tensors lie.
struct PublishedVersion {
  // What stays the same while the shapes do.
  struct Layout {
    uint64_t id = 0;
    Manifest manifest;
    std::string config;
    std::vector<std::string> ranks;
  };

  // Waits for `version` or, unless `exactly`, for the newest from that on. `known` may be null, and
  // is used again if it still holds.
  static absl::StatusOr<PublishedVersion> Await(const std::string& publisher, uint64_t version,
                                                bool exactly, absl::Duration timeout,
                                                std::shared_ptr<const Layout> known,
                                                const std::stop_token& stop);

  uint64_t number = 0;
  std::shared_ptr<const Layout> layout;
};

// "published://IP/ID/VERSION", which holds no secret.
std::string PublishedPath(const std::string& publisher, uint64_t version);

// Its checkpoints are at those paths, and have a file for each rank. `allowed` is asked before
// anything is dialled.
Source PublishedSource(const std::string& publisher,
                       std::function<absl::Status(const std::string& path)> allowed);
// The same, for one version that has been found.
Source PublishedSource(const std::string& publisher, PublishedVersion version);

}  // namespace weightlift
