#include "loader/storage/local/cache_probe.h"

#include <sys/mman.h>
#include <sys/uio.h>

#include <algorithm>
#include <random>

#include "base/units.h"

namespace weightlift {

CacheProbe::CacheProbe(int fd, uint64_t file_bytes)
    : fd_(fd),
      mapped_bytes_(RoundUp(file_bytes, kHugePageBytes) + kHugePageBytes),
      turn_(std::random_device()()) {
  void* mapping = mmap(nullptr, mapped_bytes_, PROT_READ, MAP_PRIVATE, fd, 0);
  if (mapping == MAP_FAILED) return;
  mapping_ = static_cast<std::byte*>(mapping);
  // A kernel that will not tell calls every page cached, even one far past the end.
  if (InCore(mapped_bytes_ / kPageBytes - 1)) {
    munmap(mapping_, mapped_bytes_);
    mapping_ = nullptr;
  }
}

CacheProbe::~CacheProbe() {
  if (mapping_ != nullptr) munmap(mapping_, mapped_bytes_);
}

double CacheProbe::CachedShare(uint64_t offset, uint64_t bytes) const {
  const uint64_t first = offset / kPageBytes;
  const uint64_t pages = CeilDiv(offset + bytes, kPageBytes) - first;
  // A read that finds its page missing starts to fetch it. So reads are few, and go to other pages
  // each time: else the next load would find just those cached.
  const uint64_t probes = std::min<uint64_t>(pages, mapping_ != nullptr ? 8 : 2);
  if (probes == 0) return 0;
  const uint64_t step = pages / probes;
  const uint64_t shift = turn_++ % step;
  int cached = 0;
  for (uint64_t i = 0; i < probes; ++i) {
    const uint64_t page = first + i * step + shift;
    if (mapping_ != nullptr ? InCore(page) : ReadsAtOnce(page)) ++cached;
  }
  return cached / static_cast<double>(probes);
}

bool CacheProbe::InCore(uint64_t page) const {
  unsigned char state = 0;
  return mincore(mapping_ + page * kPageBytes, kPageBytes, &state) == 0 && (state & 1) != 0;
}

bool CacheProbe::ReadsAtOnce(uint64_t page) const {
  char byte = 0;
  const iovec into{.iov_base = &byte, .iov_len = 1};
  return preadv2(fd_, &into, 1, static_cast<off_t>(page * kPageBytes), RWF_NOWAIT) == 1;
}

}  // namespace weightlift
