// Each version of a file has a folder, KEY-SIZE. It holds a lock, and the file under its hash or
// a start of it. The folder's time is that of its last use.
#include "loader/cache/version_cache.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"
#include "loader/cache/cache_writer.h"
#include "loader/cache/cached_file.h"
#include "loader/cache/hasher.h"
#include "loader/cache/hashes.h"
#include "loader/storage/address.h"
#include "loader/storage/local/local_storage.h"

namespace weightlift {
namespace {

constexpr uint64_t kDefaultDownloadsLimit = 200 * kGiB;
constexpr size_t kKeyDigits = 64;

std::vector<std::string> NamesIn(const std::string& folder) {
  return NewLocalStorage()->List(folder).value_or(std::vector<std::string>());
}

// The name of the whole file in a version's folder, or empty.
std::string WholeFileIn(const std::string& folder) {
  const std::vector<std::string> names = NamesIn(folder);
  const auto whole = std::ranges::find_if(
      names, [](const std::string& name) { return !PublishedHash::Parse(name).empty(); });
  return whole == names.end() ? "" : *whole;
}

// Removes the versions that were used longest ago, but none that is being written. A version counts
// in full from when its writer begins.
void Evict(const std::string& root, uint64_t limit) {
  std::vector<std::tuple<std::filesystem::file_time_type, std::string, uint64_t>> versions;
  uint64_t total = 0;
  std::error_code ignored;
  for (const std::string& name : NamesIn(root)) {
    uint64_t bytes = 0;
    if (name.find('-') != kKeyDigits || !IsHexHash(name.substr(0, kKeyDigits)) ||
        !absl::SimpleAtoi(name.substr(kKeyDigits + 1), &bytes)) {
      continue;
    }
    const std::string folder = absl::StrCat(root, "/", name);
    versions.emplace_back(std::filesystem::last_write_time(folder, ignored), folder, bytes);
    total += bytes;
  }
  std::ranges::sort(versions);
  for (const auto& [used, folder, bytes] : versions) {
    if (total <= limit) break;
    const auto writer = CacheWriter::TryLock({.lock = folder + "/lock"});
    if (!writer.ok() || *writer == nullptr) continue;
    std::filesystem::remove_all(folder, ignored);
    total -= bytes;
  }
}

// The Storage of WithVersionCache.
class VersionCache final : public Storage {
 public:
  VersionCache(std::unique_ptr<Storage> remote, const std::string& given)
      : remote_(std::move(remote)), secrets_(WithoutSecrets(given) == given ? "" : given) {
    if (const std::string own = OwnCacheFolder(); root_.empty() && !own.empty()) {
      root_ = own + "/downloads";
    }
  }

  absl::StatusOr<EntryKind> Stat(const std::string& path) override { return remote_->Stat(path); }
  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    return remote_->List(folder);
  }

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    WL_ASSIGN_OR_RETURN(std::unique_ptr<File> file, remote_->Open(path));
    const absl::StatusOr<std::string> folder = FolderOf(*file);
    const std::string name = folder.ok() ? WholeFileIn(*folder) : "";
    if (name.empty()) return file;
    absl::StatusOr<std::unique_ptr<File>> copy =
        OpenLocalFile(absl::StrCat(*folder, "/", name), path);
    if (!copy.ok() || (*copy)->size() != file->size()) return file;
    utimensat(AT_FDCWD, folder->c_str(), nullptr, 0);
    return NewCachedFile(*std::move(copy), file->identity(), file->stamp());
  }

  std::unique_ptr<ReadQueue> NewQueue(int depth, Fallbacks& fallbacks) override {
    return NewCacheQueue(remote_->NewQueue(depth, fallbacks), depth, fallbacks);
  }

  // For a copy, the hash that was taken as it was fetched, by the algorithm of its store if it has
  // one.
  PublishedHash HashOf(const File& file) override {
    if (file.local_copy() == nullptr) return remote_->HashOf(file);
    const std::string path = file.local_copy()->RealPath().value_or("");
    return PublishedHash::Parse(path.substr(path.rfind('/') + 1));
  }

  absl::StatusOr<CachePlace> PlaceInCache(const File& file) override {
    WL_ASSIGN_OR_RETURN(const std::string folder, FolderOf(file));
    uint64_t limit = kDefaultDownloadsLimit;
    if (!limit_.empty()) {
      const absl::StatusOr<uint64_t> given = ParseBytes(limit_);
      if (!given.ok()) return Annotate(given.status(), "WEIGHTLIFT_DOWNLOADS_LIMIT");
      limit = *given;
    }
    // What the store keeps from other users, the cache does too.
    std::error_code ignored;
    std::filesystem::create_directories(root_, ignored);
    mkdir(folder.c_str(), 0700);
    // No hash would show what a crash of the machine has done to a partial file.
    return CachePlace{.folder = folder,
                      .partial_name = MachineId() + ".incomplete",
                      .lock = folder + "/lock",
                      .limit = limit,
                      .make_room = [root = root_, folder, limit] {
                        std::error_code gone;
                        for (const std::string& name : NamesIn(folder)) {
                          if (name == "lock" || name.starts_with(MachineId())) continue;
                          std::filesystem::remove(absl::StrCat(folder, "/", name), gone);
                        }
                        Evict(root, limit);
                      }};
  }

 private:
  absl::StatusOr<std::string> FolderOf(const File& file) const {
    if (root_.empty()) {
      return absl::FailedPreconditionError("there is no home folder; set WEIGHTLIFT_DOWNLOADS");
    }
    if (file.stamp().empty()) {
      return absl::FailedPreconditionError(absl::StrCat(
          Printable(file.path()), " cannot be cached, as its server names no version of it"));
    }
    Hasher hasher;
    const std::string key = absl::StrCat(file.identity(), "\n", secrets_);
    hasher.Add(std::as_bytes(std::span(key)));
    WL_ASSIGN_OR_RETURN(const PublishedHash hash, hasher.FinishAsHex());
    return absl::StrCat(root_, "/", hash.hex, "-", file.size());
  }

  const std::unique_ptr<Storage> remote_;
  const std::string secrets_;
  std::string root_ = EnvironmentVariable("WEIGHTLIFT_DOWNLOADS");
  const std::string limit_ = EnvironmentVariable("WEIGHTLIFT_DOWNLOADS_LIMIT");
};

}  // namespace

std::unique_ptr<Storage> WithVersionCache(std::unique_ptr<Storage> remote,
                                          const std::string& given) {
  return std::make_unique<VersionCache>(std::move(remote), given);
}

}  // namespace weightlift
