#pragma once

#include <sys/types.h>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "loader/storage/cache_place.h"
#include "loader/storage/published_hash.h"

namespace weightlift {

// The one writer of a file in the local cache. It writes from front to back under another name, so
// whatever ends it leaves a start of the file to go on from, and nothing that looks whole.
class CacheWriter {
 public:
  // Null while another writer has the lock.
  static absl::StatusOr<std::unique_ptr<CacheWriter>> TryLock(CachePlace place);

  // Opens the partial file. What an earlier writer left is kept, unless that is over `most` bytes.
  absl::Status Start(uint64_t most);
  // How much of the file is there.
  uint64_t size() const { return size_; }
  absl::Status ReadBack(uint64_t offset, std::span<std::byte> into) const;
  absl::Status Append(std::span<const std::byte> bytes);

  // Syncs the file and gives it its name, which is `hash` unless the place has one. Returns its
  // path.
  absl::StatusOr<std::string> Commit(const PublishedHash& hash);
  void Discard();

  // Makes the place's link, if it has one. A file that is there stays, but with `replace`.
  absl::Status Link(bool replace = false) const;

 private:
  CacheWriter(CachePlace place, Descriptor lock)
      : place_(std::move(place)), lock_(std::move(lock)) {}

  std::string PartialPath() const { return place_.folder + "/" + place_.partial_name; }

  const CachePlace place_;
  const Descriptor lock_;
  Descriptor partial_;
  uint64_t size_ = 0;
};

// Replaces a small file at once, making its folder if need be.
absl::Status WriteAtomically(const std::string& path, const std::string& contents,
                             mode_t mode = 0666);

}  // namespace weightlift
