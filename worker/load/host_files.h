// A host's own copies of a checkpoint's files.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "loader/pipeline/progress.h"
#include "loader/storage/storage.h"
#include "weightlift/internal/exchange.pb.h"

namespace weightlift {

// The paths and identities of the files that a host could vouch for when it loaded, for reloads.
class FileOrigins {
 public:
  // Opens the files again: by index in the manifest, null where not wanted. FAILED_PRECONDITION
  // unless they are those very ones.
  absl::StatusOr<std::vector<std::unique_ptr<File>>> Reopen(Storage& storage,
                                                            std::span<const uint32_t> wanted) const;

 private:
  friend class HostFiles;

  // One file. Its identity is empty if the host had no checked copy.
  struct Origin {
    // The path, or only the name in the checkpoint if there is no identity.
    std::string path;
    std::string identity;
  };
  std::vector<Origin> origins_;
};

// A host's open checkpoint files. It lets none be read that is not known to match the one that was
// scanned. Thread-safe. The storage and the progress outlive its calls.
class HostFiles {
 public:
  HostFiles(Storage& storage, std::string checkpoint, std::shared_ptr<const Manifest> manifest,
            Progress& progress);

  const std::shared_ptr<const Manifest>& manifest() const { return manifest_; }

  // Call it first. Opens and checks the files that the host wants bytes of.
  absl::Status Open(std::span<const uint32_t> wanted, bool may_lack);
  const internal::StorageView& view() const { return view_; }

  // The coordinator ends the load if these hashes differ from the scanner's, so the files count as
  // proven.
  absl::StatusOr<std::vector<uint64_t>> Hash(std::span<const uint32_t> wanted,
                                             const std::stop_token& stop);

  // A file to read. One that is not open yet must have the scanned identity.
  absl::StatusOr<const File*> Get(uint32_t file);

  // The files by index in the manifest, null where not open. Only while no other thread uses this.
  std::span<const std::unique_ptr<File>> all() const { return files_; }

  FileOrigins Origins() const;

 private:
  // Needs the lock.
  bool IsProven(uint32_t file) const;
  // Holds the lock only between its calls to storage, which may hang.
  absl::Status OpenScanned(std::span<const uint32_t> wanted);

  Storage& storage_;
  const std::string checkpoint_;
  const std::shared_ptr<const Manifest> manifest_;
  Progress& progress_;
  internal::StorageView view_;

  mutable std::mutex mutex_;
  std::vector<std::unique_ptr<File>> files_;
  std::map<uint32_t, uint64_t> hashes_;
};

}  // namespace weightlift
