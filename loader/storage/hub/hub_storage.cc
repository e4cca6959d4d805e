#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "loader/cache/cached_file.h"
#include "loader/cache/hashes.h"
#include "loader/storage/hub/catalogue.h"
#include "loader/storage/local/local_storage.h"
#include "loader/storage/registry.h"

namespace weightlift {
namespace {

// The Storage of hf://. It opens a file in the local cache if that has it, and else on the Hub.
class HubStorage final : public Storage {
 public:
  explicit HubStorage(std::unique_ptr<HubCatalogue> catalogue)
      : catalogue_(*catalogue), remote_(NewRemoteStorage(std::move(catalogue))) {}

  absl::StatusOr<std::string> ResolveVersion(const std::string& path) override {
    WL_ASSIGN_OR_RETURN(const HubAddress resolved, catalogue_.ResolveVersion(path));
    return resolved.Text();
  }

  absl::StatusOr<EntryKind> Stat(const std::string& path) override { return remote_->Stat(path); }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    return remote_->List(folder);
  }

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    WL_ASSIGN_OR_RETURN(const HubCatalogue::Copy copy, catalogue_.FindCopy(path));
    if (copy.path.empty()) return remote_->Open(path);
    // The file keeps its hf:// address as its path, which is what a worker is allowed to open
    // again.
    WL_ASSIGN_OR_RETURN(std::unique_ptr<File> file, OpenLocalFile(copy.path, path));
    if (file->size() != copy.size) return remote_->Open(path);
    if (copy.complete) return file;
    // Until it has been checked, it may differ from the Hub's file and from another host's copy.
    std::string identity =
        HasPassed(*file, copy.hash) ? absl::StrCat(path, "\n", copy.commit) : file->identity();
    std::string stamp = absl::StrCat(copy.commit, " ", file->identity());
    return NewCachedFile(std::move(file), std::move(identity), std::move(stamp));
  }

  std::unique_ptr<ReadQueue> NewQueue(int depth, Fallbacks& fallbacks) override {
    return NewCacheQueue(remote_->NewQueue(depth, fallbacks), depth, fallbacks);
  }

  PublishedHash HashOf(const File& file) override { return catalogue_.HashOf(file.path()); }
  absl::StatusOr<CachePlace> PlaceInCache(const File& file) override {
    return catalogue_.PlaceInCache(file.path());
  }
  absl::Status NoteFetched(const std::string& named, const std::string& resolved,
                           bool replace) override {
    return catalogue_.NoteFetched(named, resolved, replace);
  }

 private:
  HubCatalogue& catalogue_;  // Owned by `remote_`.
  const std::unique_ptr<Storage> remote_;
};

// hf://org/model[@revision][/path]. The files of a complete local cache are not remote(), and
// need the queue of a local Storage.
std::unique_ptr<Storage> NewHubStorage(const std::string& /*given*/) {
  return std::make_unique<HubStorage>(std::make_unique<HubCatalogue>());
}

const DriverRegistration hub_driver({"hf"}, NewHubStorage);

}  // namespace
}  // namespace weightlift
