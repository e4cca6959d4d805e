#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "loader/storage/hub/documents.h"
#include "loader/storage/hub/hub_address.h"

namespace weightlift {

// A view of huggingface_hub's cache for one model at one revision. What cannot be read counts as
// absent.
class HubCache {
 public:
  // `root` may be empty, for no cache. Of `address`, the path is ignored.
  HubCache(const std::string& root, const HubAddress& address);

  // The commit that the revision stood for when it was last downloaded.
  std::optional<std::string> Commit() const;

  absl::Status SetCommit(const std::string& commit) const;

  // The methods below require that the revision is a commit.

  // All files of the commit, fetched or not. Only recent versions of huggingface_hub record that.
  std::optional<HubFiles> Listing() const;
  // The files that were fetched, as they are now. A link to nothing has size 0.
  HubFiles Fetched() const;

  std::string PathOf(const std::string& file) const;
  // A path that has the file at its listed size, or empty. Another commit may have left its blob.
  std::string CopyOf(const std::string& file, const HubFile& listed) const;
  std::optional<uint64_t> SizeOf(const std::string& file) const;
  CachePlace PlaceOf(const std::string& file, const PublishedHash& hash) const;

 private:
  std::string folder_;
  std::string revision_;
};

}  // namespace weightlift
