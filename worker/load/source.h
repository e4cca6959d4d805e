// Where a load's tensors come from.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "loader/checkpoint/scan.h"
#include "loader/checkpoint/shared_manifest.h"
#include "loader/storage/storage.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

// The files that hold the pieces of a load's manifest, as one host reaches them. They need not be
// on a disk: whatever can give ranges of bytes can be a Storage.
struct Source {
  std::shared_ptr<Storage> storage;
  // If set, the path by which this host reaches the checkpoint, whatever the request calls it.
  std::string own_path;
  // Whether the job starts from a manifest that this host has read.
  bool scanned_here = false;
  // If set, gives the manifest of a checkpoint that has no headers to read.
  std::function<absl::StatusOr<Scan>(const std::string& path)> scan;
  // If set, gives the source of a request that names a publisher.
  std::function<Source(const std::string& publisher)> of_publisher;

  const std::string& PathFor(const internal::LoadRecord& record) const;
};

// A manifest, and all else that a coordinator must know of a checkpoint to plan a load of it.
struct ScannedCheckpoint {
  // `spec` names the layout and the dtype, for which the model's config may be read. `path` is what
  // was scanned.
  static absl::StatusOr<std::shared_ptr<const ScannedCheckpoint>> Of(Storage& storage, Scan scan,
                                                                     const v1::LoadSpec& spec,
                                                                     const std::string& path);

  ScannedCheckpoint(std::shared_ptr<const Manifest> manifest,
                    internal::WorkerMessage::Scanned facts)
      : offered(std::move(manifest)), message(std::move(facts)) {
    message.set_manifest(offered.encoded());
  }

  OfferedManifest offered;
  internal::WorkerMessage::Scanned message;
};

}  // namespace weightlift
