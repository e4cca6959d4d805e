#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace weightlift {

// An estimator of how much of a file is in the page cache. Thread-safe.
//
// It asks mincore, which also sees through overlay mounts. Linux answers that only for files that
// the caller may write, so for others it tries reads that are not allowed to wait.
class CacheProbe {
 public:
  // `fd` outlives the probe.
  CacheProbe(int fd, uint64_t file_bytes);
  CacheProbe(const CacheProbe&) = delete;
  CacheProbe& operator=(const CacheProbe&) = delete;
  ~CacheProbe();

  // The cached share, from 0 to 1, of a range within the file. 0 where the system does not tell.
  double CachedShare(uint64_t offset, uint64_t bytes) const;

 private:
  bool InCore(uint64_t page) const;
  bool ReadsAtOnce(uint64_t page) const;

  int fd_;
  size_t mapped_bytes_;
  // A mapping of the file, never touched. Null if mincore is of no use.
  std::byte* mapping_ = nullptr;
  mutable std::atomic<uint64_t> turn_;
};

}  // namespace weightlift
