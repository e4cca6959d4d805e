// Which files the Hub's commits have, from its API or from the local cache.
#pragma once

#include <chrono>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/storage/http/object_store.h"
#include "loader/storage/hub/api.h"
#include "loader/storage/hub/cache.h"

namespace weightlift {

// The ObjectStore of hf:// addresses. It resolves a revision on every call, and lists a commit only
// once. It reads the environment at its first use.
class HubCatalogue final : public ObjectStore {
 public:
  absl::StatusOr<EntryKind> Stat(const std::string& address) override;
  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override;
  absl::StatusOr<std::shared_ptr<const RemoteObject>> Find(const std::string& address) override;

  absl::StatusOr<HubAddress> ResolveVersion(const std::string& address);

  // A file's copy in the local cache.
  struct Copy {
    // Empty if the cache lacks the file or has it at another size, which offline is an error
    // instead.
    std::string path;
    uint64_t size = 0;
    std::string commit;
    PublishedHash hash;
    // Whether no other weights of the commit would come from the Hub.
    bool complete = false;
  };
  absl::StatusOr<Copy> FindCopy(const std::string& address);

  // As in Storage.
  PublishedHash HashOf(const std::string& address);
  absl::StatusOr<CachePlace> PlaceInCache(const std::string& address);
  absl::Status NoteFetched(const std::string& named, const std::string& resolved, bool replace);

 private:
  // What is remembered of one commit: its listing, and whether the cache has all its weights.
  struct Commit {
    std::mutex mutex;
    std::shared_ptr<const HubFiles> files;  // Null until they are known.
    bool complete = false;
    std::chrono::steady_clock::time_point complete_until;
  };
  // The result of looking up an address: a file or folder of a commit.
  struct Entry {
    HubAddress address;
    std::shared_ptr<Commit> commit;
    std::shared_ptr<const HubFiles> files;
    // Whether `files` are only those that were fetched, for want of a listing.
    bool only_fetched = false;
    EntryKind kind = EntryKind::kFolder;
    HubFile file;
  };

  const HubSettings& settings();
  std::shared_ptr<Commit> Remembered(const HubAddress& address);
  absl::Status ListCommit(Entry& entry);
  absl::StatusOr<Entry> Look(const std::string& address);
  absl::StatusOr<Entry> LookForFile(const std::string& address);
  bool IsComplete(const Entry& entry);
  absl::Status NotCached(const std::string& address, std::string_view how);

  std::once_flag settings_once_;
  HubSettings settings_;
  std::mutex mutex_;
  std::list<std::pair<std::string, std::shared_ptr<Commit>>> commits_;  // The latest used first.
};

}  // namespace weightlift
