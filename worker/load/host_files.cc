#include "worker/load/host_files.h"

#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/checkpoint/content_hash.h"
#include "loader/checkpoint/verify.h"
#include "loader/storage/cache_tally.h"

namespace weightlift {

absl::StatusOr<std::vector<std::unique_ptr<File>>> FileOrigins::Reopen(
    Storage& storage, std::span<const uint32_t> wanted) const {
  const auto refuse = [](const auto&... parts) {
    return absl::FailedPreconditionError(absl::StrCat(parts..., "; load it again"));
  };
  std::vector<std::unique_ptr<File>> files(origins_.size());
  for (const uint32_t i : wanted) {
    const auto& [path, identity] = origins_[i];
    if (identity.empty()) {
      return refuse("its bytes of ", Printable(path),
                    " came from other workers, and it has no checked copy of that file");
    }
    absl::StatusOr<std::unique_ptr<File>> file = storage.Open(path);
    // These two errors are transient, and say nothing about the file.
    if (absl::IsResourceExhausted(file.status()) || absl::IsUnavailable(file.status())) {
      return file.status();
    }
    if (!file.ok()) return refuse(file.status().message());
    if ((*file)->identity() != identity) {
      return refuse(Printable(path), " has changed since the model was loaded");
    }
    files[i] = *std::move(file);
  }
  return files;
}

HostFiles::HostFiles(Storage& storage, std::string checkpoint,
                     std::shared_ptr<const Manifest> manifest, Progress& progress)
    : storage_(storage),
      checkpoint_(std::move(checkpoint)),
      manifest_(std::move(manifest)),
      progress_(progress) {}

absl::Status HostFiles::Open(std::span<const uint32_t> wanted, bool may_lack) {
  const std::scoped_lock lock(mutex_);
  WL_ASSIGN_OR_RETURN(
      files_, OpenVerified(storage_, checkpoint_, *manifest_, wanted,
                           {.may_lack = may_lack, .on_progress = [&] { ++progress_.steps; }}));
  CacheTally cache;
  for (const uint32_t i : wanted) {
    if (files_[i] == nullptr) {
      view_.add_missing_files(i);
      continue;
    }
    IsProven(i) ? view_.add_proven_files(i) : view_.add_unproven_files(i);
    cache.Add(*files_[i]);
  }
  view_.set_shared(cache.shared());
  view_.set_cached(cache.cached());
  view_.set_checkpoint(Printable(checkpoint_));
  return absl::OkStatus();
}

bool HostFiles::IsProven(uint32_t file) const {
  return files_[file] != nullptr &&
         (hashes_.contains(file) || HasScannedIdentity(*files_[file], manifest_->files()[file]));
}

absl::Status HostFiles::OpenScanned(std::span<const uint32_t> wanted) {
  std::vector<uint32_t> closed;
  std::unique_lock lock(mutex_);
  for (const uint32_t i : wanted) {
    if (i >= files_.size()) return absl::InvalidArgumentError("the manifest has no such file");
    if (files_[i] == nullptr) closed.push_back(i);
  }
  if (closed.empty()) return absl::OkStatus();
  lock.unlock();
  WL_ASSIGN_OR_RETURN(
      auto opened, OpenVerified(storage_, checkpoint_, *manifest_, closed, {.scanned_here = true}));
  lock.lock();
  for (const uint32_t i : closed) {
    if (files_[i] == nullptr) files_[i] = std::move(opened[i]);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint64_t>> HostFiles::Hash(std::span<const uint32_t> wanted,
                                                      const std::stop_token& stop) {
  WL_RETURN_IF_ERROR(OpenScanned(wanted));
  const std::scoped_lock lock(mutex_);
  std::vector<uint32_t> fresh(wanted.begin(), wanted.end());
  std::erase_if(fresh, [&](uint32_t i) { return hashes_.contains(i); });
  std::vector<const File*> files;
  files.reserve(fresh.size());
  for (const uint32_t i : fresh) files.push_back(files_[i].get());
  WL_ASSIGN_OR_RETURN(std::vector<uint64_t> hashes,
                      HashContents(files, stop, [&] { ++progress_.steps; }));
  for (size_t n = 0; n < fresh.size(); ++n) hashes_[fresh[n]] = hashes[n];
  hashes.clear();
  for (const uint32_t i : wanted) hashes.push_back(hashes_[i]);
  return hashes;
}

absl::StatusOr<const File*> HostFiles::Get(uint32_t file) {
  WL_RETURN_IF_ERROR(OpenScanned(std::array{file}));
  const std::scoped_lock lock(mutex_);
  if (IsProven(file)) return files_[file].get();
  return absl::FailedPreconditionError(
      absl::StrCat(Printable(files_[file]->path()),
                   " has not been compared with the file that the load was planned for"));
}

FileOrigins HostFiles::Origins() const {
  const std::scoped_lock lock(mutex_);
  FileOrigins result;
  for (uint32_t i = 0; i < files_.size(); ++i) {
    result.origins_.push_back(IsProven(i)
                                  ? FileOrigins::Origin{files_[i]->path(), files_[i]->identity()}
                                  : FileOrigins::Origin{.path = manifest_->files()[i].name});
  }
  return result;
}

}  // namespace weightlift
