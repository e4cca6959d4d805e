// Gets a range of a file into the page cache in huge pages. A plain read with read-ahead off fills
// small ones, which takes about twice as long.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace weightlift {

// A mapping that prefetches a range of a file when kAdvice is applied to it. A fault in a mapping
// that asks for huge pages fetches the whole huge page around it. This maps one small page of each,
// so that the cache does not count as the process's memory.
class HugeFetch {
 public:
  HugeFetch() = default;
  // Covers the huge pages that lie wholly within the range, so it fetches no byte beyond.
  HugeFetch(int fd, uint64_t offset, uint64_t bytes);

  // The arguments of the madvise that does the fetch. Its failure is harmless.
  static constexpr int kAdvice = 22;  // MADV_POPULATE_READ, which older headers lack.
  void* address() const { return mapping_.get(); }
  // 0 if there is nothing to do.
  size_t length() const { return length_; }

 private:
  std::shared_ptr<std::byte> mapping_;
  size_t length_ = 0;
};

}  // namespace weightlift
