#include "loader/storage/local/huge_fetch.h"

#include <sys/mman.h>

#include "base/units.h"

namespace weightlift {

HugeFetch::HugeFetch(int fd, uint64_t offset, uint64_t bytes) {
  const uint64_t first = CeilDiv(offset, kHugePageBytes);
  const uint64_t last = (offset + bytes) / kHugePageBytes;
  if (last <= first) return;
  const size_t length = (last - first) * kPageBytes;
  void* reserved = mmap(nullptr, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserved == MAP_FAILED) return;
  mapping_.reset(static_cast<std::byte*>(reserved),
                 [length](std::byte* at) { munmap(at, length); });
  for (uint64_t page = first; page < last; ++page) {
    if (mmap(mapping_.get() + (page - first) * kPageBytes, kPageBytes, PROT_READ,
             MAP_SHARED | MAP_FIXED, fd, static_cast<off_t>(page * kHugePageBytes)) == MAP_FAILED) {
      return;
    }
  }
  // Without MADV_RANDOM, each fault would fetch the next huge page too.
  if (madvise(reserved, length, MADV_HUGEPAGE) == 0 &&
      madvise(reserved, length, MADV_RANDOM) == 0) {
    length_ = length;
  }
}

}  // namespace weightlift
