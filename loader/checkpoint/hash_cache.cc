#include "loader/checkpoint/hash_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <array>
#include <atomic>
#include <string>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "base/machine.h"

namespace weightlift {
namespace {

constexpr size_t kCacheSlots = size_t{1} << 18;

// One slot of the cache. `check` ties the hash to an identity, so an entry that is torn or another
// file's is a miss, and neither table needs a lock.
struct CacheEntry {
  uint64_t hash = 0;
  uint64_t check = 0;
};

// Its words are used atomically.
CacheEntry& EntryInMemory(size_t slot) {
  static constinit std::array<CacheEntry, kCacheSlots / 4> table{};
  return table[slot % table.size()];
}

size_t SlotOf(std::string_view identity) {
  return XXH3_64bits(identity.data(), identity.size()) % kCacheSlots;
}

uint64_t CheckOf(std::string_view identity, uint64_t hash) {
  return XXH3_64bits_withSeed(identity.data(), identity.size(), ~hash);
}

Descriptor OpenCacheFile() {
  const std::string folder = OwnCacheFolder();
  if (folder.empty()) return {};
  mkdir(folder.substr(0, folder.rfind('/')).c_str(), 0700);
  mkdir(folder.c_str(), 0700);
  // Machines may share a home. The 1 stands for how contents are hashed.
  const std::string path = absl::StrCat(folder, "/hashes-1-", HostName());
  Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  struct stat found{};
  if (fstat(file.get(), &found) != 0 || !S_ISREG(found.st_mode) || found.st_nlink != 1 ||
      found.st_uid != geteuid() || (found.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    return {};
  }
  return file;
}

}  // namespace

HashCache::HashCache() : file_(OpenCacheFile()) {}

std::optional<uint64_t> HashCache::Find(std::string_view identity) const {
  const size_t slot = SlotOf(identity);
  CacheEntry& kept = EntryInMemory(slot);
  CacheEntry entry = {.hash = std::atomic_ref(kept.hash), .check = std::atomic_ref(kept.check)};
  if (entry.check == CheckOf(identity, entry.hash)) return entry.hash;
  if (file_.valid() &&
      pread(file_.get(), &entry, sizeof(entry), static_cast<off_t>(slot * sizeof(entry))) > 0 &&
      entry.check == CheckOf(identity, entry.hash)) {
    return entry.hash;
  }
  return std::nullopt;
}

void HashCache::Add(std::string_view identity, uint64_t hash) const {
  const size_t slot = SlotOf(identity);
  const CacheEntry entry = {.hash = hash, .check = CheckOf(identity, hash)};
  CacheEntry& kept = EntryInMemory(slot);
  std::atomic_ref(kept.hash).store(entry.hash);
  std::atomic_ref(kept.check).store(entry.check);
  if (!file_.valid()) return;
  std::ignore =
      pwrite(file_.get(), &entry, sizeof(entry), static_cast<off_t>(slot * sizeof(entry)));
}

}  // namespace weightlift
